"""The expert MLP on one GPU: the `gpu` tests, then every backend beside its peers.

    python benchmarks/gpu.py

It needs torch, Triton, transformers and PEFT, and pytest for the tests. It downloads nothing, and names whatever it
leaves out to end in time. `TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny` tries it on a CPU.
"""

import argparse
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

import torch  # noqa: E402
from kernel_contenders import CONTENDERS, Problem, Unavailable, make_problem  # noqa: E402

from moe_parallel.train.flops import measure_matmul  # noqa: E402

SECONDS, TEST_SECONDS = 460, 200
# experts, top-k, hidden, width. GPT-OSS lends its sizes alone: these experts have no bias and a plain SwiGLU.
SHAPES = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14336), "GPT-OSS-20B": (32, 4, 2880, 2880)}


def run_tests() -> bool:
    if importlib.util.find_spec("pytest") is None:
        print("The gpu tests are left out: pytest is not installed. Results are still checked against the reference.")
        return True
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "tests/kernels",
        "tests/parallel",
        "tests/train",
        "tests/test_gradients.py",
    ]
    tests = subprocess.Popen(command, cwd=ROOT, start_new_session=True)
    try:
        return tests.wait(TEST_SECONDS) == 0
    except subprocess.TimeoutExpired:
        os.killpg(tests.pid, signal.SIGKILL)
        print(f"\nThe gpu tests did not end in {TEST_SECONDS} s. Run this again: what has been compiled is cached.")
        return False


def stop_in_time() -> None:
    """From a timer, since one contender's compilation can outlast the time that is left."""
    print("\nOut of time: the other rows are left out. Run this again: what has been compiled is cached.", flush=True)
    os._exit(1)


def measure(problem: Problem, forward: Callable[[], torch.Tensor]) -> tuple[float, float, float, float]:
    """Return the seconds of a forward and a backward, the bytes kept between them and at the peak, and the error."""
    cuda = problem.x.is_cuda

    def step() -> tuple[torch.Tensor, int]:
        out = forward()
        kept = torch.cuda.memory_allocated() - out.nbytes if cuda else 0
        out.backward(problem.x.detach())
        problem.drop_gradients()
        return out.detach(), kept

    error = float((step()[0] - problem.expected).float().norm() / problem.expected.float().norm())
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if cuda else 0
    kept = step()[1] - before
    peak = torch.cuda.max_memory_allocated() - before if cuda else 0
    times = []
    for _ in range(5 if cuda else 1):
        torch.get_device_module(problem.x.device).synchronize()
        start = time.perf_counter()
        step()
        torch.get_device_module(problem.x.device).synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2], kept, peak, error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--tiny", action="store_true", help="toy sizes and no tests, to try the command itself")
    arguments, timer = parser.parse_args(), threading.Timer(SECONDS, stop_in_time)
    timer.daemon = True
    timer.start()
    if not (torch.cuda.is_available() or (arguments.tiny and os.environ.get("TRITON_INTERPRET") == "1")):
        sys.exit("error: there is no GPU. To try the command on a CPU, use TRITON_INTERPRET=1 and --tiny.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    passed = arguments.tiny or run_tests()

    shapes, tokens = ({"tiny": (4, 2, 32, 16)}, 24) if arguments.tiny else (SHAPES, arguments.tokens)
    dense = measure_matmul(device, dtype)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"\n{name}, {dtype}, {tokens} tokens, forward and backward. A dense matmul: {dense / 1e12:.1f} TFLOP/s.\n")
    print(
        "| sizes | routing | trains | contender | TFLOP/s | share of dense | kept MiB | peak MiB |\n" + "|---" * 8 + "|"
    )
    for shape, trains, routing in itertools.product(shapes, ("full", "LoRA"), ("even", "skewed")):
        problem = make_problem(shapes[shape], tokens, routing == "skewed", trains == "LoRA", device, dtype)
        for contender, build in CONTENDERS.items():
            try:
                seconds, kept, peak, error = measure(problem, build(problem))
                if not error < 3e-2:
                    raise RuntimeError(f"off the reference by {error:.1e}")
                rate = problem.flops / seconds
                cells = f"{rate / 1e12:.1f} | {rate / dense:.0%} | {kept / 2**20:.0f} | {peak / 2**20:.0f}"
            except (Unavailable, torch.OutOfMemoryError) as reason:
                cells = f"left out: {str(reason).splitlines()[0][:80]} | | |"
            except Exception as failure:
                cells, passed = f"FAILED: {failure!r:.200} | | |", passed and not contender.startswith("ours")
            problem.drop_gradients()
            print(f"| {shape} | {routing} | {trains} | {contender} | {cells} |", flush=True)
        del problem
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
