"""RoBERTa, and the dialogue that it reads."""
