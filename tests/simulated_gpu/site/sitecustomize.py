"""Python imports this at its start if the folder is on PYTHONPATH. So a launcher's ranks get the cards too."""

import os
import traceback

try:
    from tests.simulated_gpu import install
    from tests.simulated_gpu.card import Card

    install.use(Card.from_environment())
except Exception:
    # Python itself would go on, and the program would run on the CPU.
    traceback.print_exc()
    os._exit(1)
