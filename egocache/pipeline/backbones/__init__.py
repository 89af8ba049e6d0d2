"""The frozen networks. They import torch, so stages import them only when there is work to do."""
