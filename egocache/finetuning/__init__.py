"""Fine-tuning a backbone on the training split. The result is a weights folder for that backbone's stage."""
