"""What people say: requests, which address a listener, and remarks, which do not."""

from typing import Literal

Split = Literal["train", "val"]

# The splits share how a sentence opens, which is the cue to learn, but never how it ends.
REQUEST_OPENINGS = ("Can you", "Could you")
REQUEST_ENDINGS: dict[Split, tuple[str, ...]] = {
    "train": (
        *("help me", "sit down", "come here", "hold this", "wait here", "stand up", "call me", "show me"),
        *("move over", "say more", "read it", "look up", "join us", "make tea", "go first", "try again"),
        *("hurry up", "open it", "tell me", "take one", "lean back", "dry these", "lock up", "find out"),
    ),
    "val": (
        *("slow down", "hear me", "fix that", "come in", "pay now", "carry it"),
        *("wash up", "teach me", "stay put", "get milk", "drive us", "turn round"),
    ),
}
REMARK_OPENINGS = (
    "The bus",
    "The van",
    "That car",
    "The train",
    "His bike",
    "Her boat",
    "My cab",
    "Our tram",
)
REMARK_ENDINGS: dict[Split, tuple[str, ...]] = {
    "train": ("was late", "is red", "broke down", "got wet", "looks old", "has gone", "ran well", "is here"),
    "val": ("was full", "is blue", "got hit", "went by", "has left"),
}


def requests(split: Split) -> list[str]:
    return [f"{opening} {ending}?" for opening in REQUEST_OPENINGS for ending in REQUEST_ENDINGS[split]]


def remarks(split: Split) -> list[str]:
    return [f"{opening} {ending}." for opening in REMARK_OPENINGS for ending in REMARK_ENDINGS[split]]
