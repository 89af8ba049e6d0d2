"""egocache."""
