"""The Lightning side: the module, the rollout DataModule, the Trainer, callbacks and checkpoints."""
