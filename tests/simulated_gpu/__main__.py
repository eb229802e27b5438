"""Run a command on simulated CUDA cards."""

import argparse
import sys

from tests.simulated_gpu.build import unavailable_reason
from tests.simulated_gpu.card import GIB, MODELS, Card
from tests.simulated_gpu.commands import run_on_cards

parser = argparse.ArgumentParser(prog="python -m tests.simulated_gpu", description=__doc__)
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("--arch", choices=MODELS, default="sm90")
parser.add_argument("--memory_gib", type=float, help="of each card. By default that of a real one.")
parser.add_argument("--no_triton", action="store_true", help="as on a machine where it cannot compile. This is faster.")
parser.add_argument("--lazy_memory", action="store_true", help="do not fill new memory with NaN, for a dry run.")
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if not arguments.command:
    parser.error("give a command to run")
if reason := unavailable_reason():
    sys.exit(f"error: {reason}")
memory = arguments.memory_gib and int(arguments.memory_gib * GIB)
card = Card(
    arguments.arch, arguments.gpus, memory, triton=not arguments.no_triton, marks_unwritten=not arguments.lazy_memory
)
sys.exit(run_on_cards(card, arguments.command).returncode)
