"""When one process fails, all exit, and only the first error is shown.

The others' errors are its echoes ("connection closed by peer"). The ranks settle who was first in the job's key-value
store, which still answers while a collective is stuck.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn

from swiftrl.config.references import redact
from swiftrl.messages import UserError

if TYPE_CHECKING:
    from torch.distributed import Store

_GRACE_SECONDS = 3.0
"""For a rank to finish what it is writing, or to fail by itself."""


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Surrounds a worker's job. A lone process's exceptions pass through."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return

    import torch.distributed  # noqa: F401  (not for the first time in the thread)

    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(done,), name="failure watch", daemon=True)
    watcher.start()
    try:
        yield
    except UserError as error:
        _fail(2, f"error: {error}")
    except Exception:
        _fail(1, f"Process {os.environ['RANK']} failed:\n{traceback.format_exc()}")
    finally:
        done.set()
        watcher.join(_GRACE_SECONDS)


def _store() -> Store | None:
    """A connection of our own. torch's launcher hosts the store from the start; otherwise rank 0 does, once joined."""
    import torch.distributed as dist

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not dist.is_initialized():
        return None
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=10))
    return dist.PrefixStore(f"swiftrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _watch(done: threading.Event) -> None:
    store = None
    with suppress(RuntimeError):  # The store has gone with its host, which the next collective will notice.
        while not done.wait(0.5):
            store = store or _store()
            if store is not None and store.check(["exit code"]):
                code = int(store.get("exit code"))
                time.sleep(_GRACE_SECONDS)
                _leave(store, code)


def _fail(code: int, text: str) -> NoReturn:
    store, first = None, True
    with suppress(RuntimeError):
        store = _store()
        if store is not None and store.add("failures", 1) > 1:
            code, first = int(store.get("exit code")), False
    if first:
        print(redact(text), file=sys.stderr, flush=True)
        if store is not None:
            with suppress(RuntimeError):
                store.set("exit code", str(code))
    _leave(store, code)


def _leave(store: Store | None, code: int) -> NoReturn:
    if store is not None:
        # The store ends with its host, so stay until every rank has read the exit code.
        with suppress(RuntimeError):
            store.add("leaving", 1)
            deadline = time.monotonic() + 2 * _GRACE_SECONDS
            while store.add("leaving", 0) < int(os.environ["WORLD_SIZE"]) and time.monotonic() < deadline:
                time.sleep(0.05)
            if os.environ["RANK"] == "0":
                time.sleep(0.2)
    sys.stdout.flush()
    # An orderly shutdown would wait for collectives that can no longer finish.
    os._exit(code)
