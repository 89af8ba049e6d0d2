# Table 4 of the SICNet paper: the length of the conversational context.
# Each row reads its own recipe of `roberta`. docs/sicnet.md has the commands that extract them.
head: sicnet
settings: {preset: paper, visual: false}
unit: utterance
unknown_speakers: true   # the paper's counts of utterances include speaker -1
seeds: [0, 1, 2]
rows:
  - name: Current utterance
    settings: {text: "roberta@context_s=0,tokens=true,transcript.source=whisper"}
    published: {map: 59.46}
  - name: 5 s
    settings: {text: "roberta@context_s=5,tokens=true,transcript.source=whisper"}
    published: {map: 63.18}
  - name: 10 s
    settings: {text: "roberta@context_s=10,tokens=true,transcript.source=whisper"}
    published: {map: 67.17}
  - name: 15 s
    settings: {text: "roberta@context_s=15,tokens=true,transcript.source=whisper"}
    published: {map: 66.65}
