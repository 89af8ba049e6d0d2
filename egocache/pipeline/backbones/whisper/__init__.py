"""Whisper's encoder and decoder."""
