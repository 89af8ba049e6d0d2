"""Times each command and the Python calls on the demo's sample, each in a new process, imports included."""

import shlex
import tempfile
from pathlib import Path

from simulation.measuring import CLIP, RESNET, ROBERTA, WHISPER, can_download, hardware
from simulation.processes import run_command, run_python

from egocache.demo import SAMPLE

VIDEO = min(Path(str(SAMPLE)).glob("v2/clips/*.mp4"))
SWEEP = "head: egoadapt\nsettings: {pose: landmark-pose, epochs: 2}\nseeds: [0, 1]\nrows: [{name: Full}]\n"
COMMANDS = [
    "--help",
    "list",
    "ingest SAMPLE",
    "extract --for egoadapt --set pose=landmark-pose --dry-run",
    "extract --for egoadapt --set pose=landmark-pose",
    "extract --for egoadapt --set pose=landmark-pose  # nothing to do",
    "extract --for sicnet --set face=clip-face",
    "status",
    "verify",
    "gc",
    "train-head egoadapt --out run --set pose=landmark-pose",
    "train-head sicnet --out sicnet --set face=clip-face",
    "train-head social --out social",
    "evaluate run",
    "evaluate run --robustness",
    "sweep sweep.yaml",
    "report",
    "report run",
    "export features.h5",
    "finetune roberta --out roberta",
    "extract VIDEO --stage speakers --cache detected",
    "export tables --cache detected",
    "predict run VIDEO --cache scored",
    "predict run VIDEO --cache scored --render scored.mp4",
]
CALLS = [
    "egocache.open()",
    "c = egocache.open(); c.read('whisper', c.utterances.id[0])",
    "d = egocache.open().dataset(['whisper', 'clip']); d.collate(list(d))",
]


def main() -> None:
    if not all(map(can_download, (WHISPER, CLIP, ROBERTA, RESNET))):
        print("Skipped: the commands need the default models, which cannot be downloaded.")
        return
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("sweep.yaml").write_text(SWEEP)
        for command in COMMANDS:
            words = [{"SAMPLE": SAMPLE, "VIDEO": VIDEO}.get(word, word) for word in shlex.split(command, comments=True)]
            print(f"{command:70} {run_command(*words, folder=folder)}", flush=True)
        for call in CALLS:
            print(f"{call:70} {run_python('-c', f'import egocache; {call}', folder=folder)}", flush=True)


if __name__ == "__main__":
    main()
