"""Runs nnU-Net's own training command with its network accelerated: `python -m voxelith.torch.nnunet_train`.

It takes the arguments of `nnUNetv2_train`. The trainer keeps its class and the network its keys, so the results folder
is one that plain nnU-Net would have written.
"""

import sys
from importlib import import_module
from typing import Any

from voxelith.torch.accelerating import accelerate


def main() -> None:
    try:
        command: Any = import_module("nnunetv2.run.run_training")
    except ModuleNotFoundError as error:
        sys.exit(f"Training with nnU-Net needs its package, which `pip install nnunetv2` brings: {error}.")
    plain_trainer = command.get_trainer_from_args

    def accelerated_trainer(*args: Any, **kwargs: Any) -> Any:
        trainer = plain_trainer(*args, **kwargs)
        if trainer.device.type != "cpu":
            sys.exit(f"Voxelith trains on the CPU. For -device {trainer.device.type}, use nnUNetv2_train itself.")
        initialize = trainer.initialize

        def initialize_and_accelerate() -> None:
            initialize()
            trainer.network = accelerate(trainer.network)
            trainer.print_to_log_file("Voxelith runs the network.")

        trainer.initialize = initialize_and_accelerate
        return trainer

    command.get_trainer_from_args = accelerated_trainer
    sys.argv[1:1] = ["-device", "cpu"]  # nnU-Net's default is a GPU.
    command.run_training_entry()


if __name__ == "__main__":
    main()
