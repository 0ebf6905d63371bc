"""Real gloo ranks that stay alive between tests, because importing torch and NeMo takes longer than most tests."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from nemo_distloss.cli.world import leave_world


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


def _serve(rank, pipe, environment):
    os.setpgid(0, 0)  # so that its helpers, such as the checkpoint writer's, end with it
    os.environ.update(environment)
    torch.set_num_threads(1)
    frozen = 0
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
            pipe.send_bytes(pickle.dumps((True, result)))
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc(limit=-8))))
            _clean_up()


class Ranks:
    def __init__(self, **environment):
        self.environment = environment
        self.workers = []

    def __call__(self, size, function, *args, **kwargs):
        """Run `function` on `size` ranks of a fresh world, and return what each returned."""
        context = multiprocessing.get_context("spawn")
        while len(self.workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(len(self.workers), theirs, self.environment))
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        pipes, results, failures = [pipe for _, pipe in self.workers[:size]], {}, []
        with tempfile.TemporaryDirectory() as folder:
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs, size, f"{folder}/store", os.getcwd())))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, timeout=3 if failures else 300)
                try:
                    ok, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                except (IndexError, EOFError):  # after one rank's failure, the others may be stuck in a collective
                    self.close()
                    failures.append("a rank hangs, or died")
                    break
                failures += [] if ok else [results[ready[0]]]
        if failures:
            pytest.fail(failures[0], pytrace=False)
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self.workers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        self.workers = []


def grid(inner):
    """Two groups for this rank: its `inner` neighbours, and the ranks at its place in the other such groups."""
    ranks = torch.arange(dist.get_world_size()).view(-1, inner)
    return tuple(dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (ranks, ranks.T))


def collectives(function):
    """The result of `function`, and the names of the collectives that gloo ran for it."""
    with torch.profiler.profile() as profile:
        result = function()
    return result, [event.name.removeprefix("gloo:") for event in profile.events() if event.name.startswith("gloo:")]
