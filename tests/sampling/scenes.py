"""Holds a thread in each situation that the sampler must tell apart, until its input closes. Runs on Python 3.9.

A comment at the end of a line names the situation.
"""

import asyncio
import dataclasses
import hashlib
import os
import queue
import select
import socket
import subprocess
import sys
import threading
import time


def sleeps():
    time.sleep(3600)  # sleep


def locks():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # lock


def queues():
    queue.Queue().get(timeout=3600)  # queue


def pipes():
    os.read(os.pipe()[0], 1)  # pipe


def receives():
    ours, _theirs = socket.socketpair()
    ours.recv(1)  # socket


def polls():
    select.select([os.pipe()[0]], [], [])  # poll


def waits():
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    os.waitpid(child.pid, 0)  # child


def größe_模():
    time.sleep(3600)  # unicode


def deep(levels=900):
    return deep(levels - 1) if levels else time.sleep(3600)  # deep


@dataclasses.dataclass
class Thing:
    def __post_init__(self):
        time.sleep(3600)  # method


def constructs():
    Thing()  # constructor


async def awaited():
    sleeps_in_turn = time.sleep
    sleeps_in_turn(3600)  # coroutine


def awaits():
    asyncio.run(awaited())  # event loop


def numbers():
    while True:
        yield sum(range(20))  # generator


def spins():
    any(number < 0 for number in numbers())  # consumer


def hashes():
    while True:
        hashlib.pbkdf2_hmac("sha256", b"secret value", b"salt", 20_000)  # native


SCENES = [
    sleeps,
    locks,
    queues,
    pipes,
    receives,
    polls,
    waits,
    größe_模,
    deep,
    constructs,
    awaits,
    spins,
    spins,
    hashes,
]
for scene in SCENES:
    threading.Thread(target=scene, daemon=True).start()
print(os.getpid(), flush=True)
sys.stdin.read()  # main
os._exit(0)
