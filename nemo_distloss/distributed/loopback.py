"""Keeps the ranks of one machine off the network."""

import socket

import torch.distributed as dist


def loopback_interface() -> str:
    """Its name, for ``GLOO_SOCKET_IFNAME``."""
    return socket.if_nameindex()[0][1]


def loopback_store(port: int, rank: int, ranks: int) -> dist.Store:
    """torch's own store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    return dist.TCPStore("127.0.0.1", port, ranks, rank == 0, master_listen_fd=listener, use_libuv=False)


def reserved_port() -> socket.socket:
    """A free port for ``loopback_store``. Until this socket is closed, the system gives it to no other program."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # it never listens, so the store may bind too
    holder.bind(("127.0.0.1", 0))
    return holder
