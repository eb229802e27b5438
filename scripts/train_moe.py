"""Fine-tune a mixture-of-experts model: `torchrun scripts/train_moe.py --expert_degree 8`. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The checkout that holds this script is the one that runs, installed or not.
    root = Path(__file__).resolve().parents[1]
    sys.path[:0] = [str(root), str(root / "kernels")]
    from moe_parallel.cli import main

    main(["train", *sys.argv[1:]])
