"""Programs to attach to. Each repeats the same work, and answers a line on stdin with what it has seen.

`train` is a training loop, and `serve` a threaded HTTP server with clients, whose main thread only waits in a join.
"""

import gc
import hashlib
import json
import os
import signal
import sys
import threading
import time
import traceback

results, pauses, rounds = set(), [0.0], [0]


def note_pause(since):
    now = time.monotonic()
    pauses[0] = max(pauses[0], now - since)
    return now


def train():
    import torch

    torch.set_num_threads(1)
    last = None
    while True:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 10))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        data = torch.utils.data.TensorDataset(torch.randn(2560, 256), torch.randint(10, (2560,)))
        for inputs, labels in torch.utils.data.DataLoader(data, batch_size=128):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            time.sleep(0.002)  # as for a device
            last = note_pause(last or time.monotonic())
        results.add(hashlib.sha256(model[0].weight.detach().numpy().tobytes()).hexdigest())
        rounds[0] += 1


def serve():
    import http.client
    import http.server

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = hashlib.sha256(repr(sorted(range(2000), key=str)).encode()).hexdigest().encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def ask():
        while True:
            began, connection = time.monotonic(), http.client.HTTPConnection(*server.server_address)
            connection.request("GET", "/")
            results.add(connection.getresponse().read().decode())
            connection.close()
            note_pause(began)
            rounds[0] += 1
            time.sleep(0.02)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threads = [threading.Thread(target=work) for work in (server.serve_forever, ask, ask, ask)]
    for thread in threads:
        thread.start()
    threads[0].join()


def is_optaps(entry):
    return entry[0].f_code.co_name in ("_join", "_guarded")


def state():
    """What optap must leave as it was."""
    hooks = getattr(sys.modules.get("torch.optim.optimizer"), "_global_optimizer_post_hooks", ())
    loaders = sys.modules.get("torch.utils.data.dataloader")
    frames = sys._current_frames()
    return {
        "results": sorted(results),
        "environment": hashlib.sha256(repr(os.environ).encode()).hexdigest(),
        "path": sys.path,
        "finders": len(sys.meta_path),
        "modules": [name for name in list(sys.modules) if "optap" in name],
        "globals": sorted(globals()),
        "handlers": [repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
        "callbacks": [len(gc.callbacks), len(hooks), loaders and repr(loaders._BaseDataLoaderIter.__next__)],
        "foreign_threads": sum(any(map(is_optaps, traceback.walk_stack(frame))) for frame in frames.values()),
    }


def answer():
    for _ in sys.stdin:
        wanted = rounds[0] + 2
        while rounds[0] < wanted:
            time.sleep(0.01)
        pause, pauses[0] = pauses[0], 0.0
        print(json.dumps({"state": state(), "pause_s": pause}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=answer, daemon=True).start()
    {"train": train, "serve": serve}[sys.argv[1]]()
