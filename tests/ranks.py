"""Real gloo ranks for tests.

Importing torch and NeMo takes longer than most tests. So the ranks are forked from one process that has imported them,
and they stay alive between tests.
"""

import contextlib
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import traceback
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from nemo_distloss.cli.world import leave_world

# Lightning and NeMo keep some runs alive for good, and with them gloo's threads, which poll while the rank is idle.
_MOST_THREADS = 60


def _clean_up():
    if state := sys.modules.get("megatron.core.parallel_state"):
        state.destroy_model_parallel()
    if dist.is_initialized():
        leave_world()
    # A group's threads poll until it is freed, and those of hundreds of old models would fill a core.
    if rotary := sys.modules.get("megatron.core.models.common.embeddings.rotary_pos_embedding"):
        rotary.RotaryEmbedding.forward.cache_clear()
    if (logger := sys.modules.get("nemo.lightning.one_logger_callback")) and logger.OneLoggerNeMoCallback._instance:
        vars(logger.OneLoggerNeMoCallback._instance).update(log=None, log_dict=None)  # bound to the last model
    gc.collect()


def _fork_ranks(requests, environment, modules):
    os.environ.update(environment)
    torch.set_num_threads(1)
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while True:
            rank, pipe = requests.recv()
            if not (pid := os.fork()):
                requests.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.setpgid(0, 0)  # so that its helpers, such as the checkpoint writer's, end with it
                _serve(rank, pipe)
                os.killpg(0, signal.SIGKILL)
            pipe.close()
            requests.send(pid)


def _serve(rank, pipe):
    frozen = len(sys.modules)
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs, size, store, folder = pickle.loads(job)
            os.chdir(folder)
            if len(sys.modules) > frozen + 200:  # keeps large imports out of each collection
                frozen = len(sys.modules)
                gc.freeze()
            timeout = timedelta(seconds=120)
            dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
            result = function(*args, **kwargs)
            if dist.is_initialized():  # a run may be refused before it has made its world
                dist.barrier()
            _clean_up()
            pipe.send_bytes(pickle.dumps((True, result, psutil.Process().num_threads())))
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc(limit=-8), 0)))
            _clean_up()


class Ranks:
    def __init__(self, *modules, **environment):
        self.requests, theirs = multiprocessing.Pipe()
        self.parent = multiprocessing.get_context("spawn").Process(
            target=_fork_ranks, args=(theirs, environment, modules)
        )
        self.parent.start()
        theirs.close()
        self.workers = []

    def __call__(self, size, function, *args, **kwargs):
        """Run `function` on `size` ranks of a fresh world, and return what each returned."""
        while len(self.workers) < size:
            ours, theirs = multiprocessing.Pipe()
            self.requests.send((len(self.workers), theirs))
            self.workers.append((self.requests.recv(), ours))
            theirs.close()
        pipes, results, failures = [pipe for _, pipe in self.workers[:size]], {}, []
        has_leaked = False
        with tempfile.TemporaryDirectory() as folder:
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs, size, f"{folder}/store", os.getcwd())))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, timeout=3 if failures else 300)
                try:
                    ok, results[ready[0]], threads = pickle.loads(ready[0].recv_bytes())
                except (IndexError, EOFError):  # after one rank's failure, the others may be stuck in a collective
                    self.restart()
                    failures.append("a rank hangs, or died")
                    break
                failures += [] if ok else [results[ready[0]]]
                has_leaked = has_leaked or threads > _MOST_THREADS
        if has_leaked:
            self.restart()
        if failures:
            pytest.fail(failures[0], pytrace=False)
        return [results[pipe] for pipe in pipes]

    def restart(self):
        """The next test gets new processes."""
        for pid, _ in self.workers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        self.workers = []

    def close(self):
        self.restart()
        self.parent.kill()
        self.parent.join()


def grid(inner):
    """Two groups for this rank: its `inner` neighbours, and the ranks at its place in the other such groups."""
    ranks = torch.arange(dist.get_world_size()).view(-1, inner)
    return tuple(dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (ranks, ranks.T))


def collectives(function):
    """The result of `function`, and the names of the collectives that gloo ran for it."""
    with torch.profiler.profile() as profile:
        result = function()
    return result, [event.name.removeprefix("gloo:") for event in profile.events() if event.name.startswith("gloo:")]
