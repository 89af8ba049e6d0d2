"""The parts of make_demo_sample.py: `plan` decides what happens, and the other modules render it."""
