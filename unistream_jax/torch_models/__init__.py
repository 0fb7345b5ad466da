"""Pretrained PyTorch models, for evaluation and labelling. Nothing else imports torch."""
