# Table 3 of the SICNet paper: the components of the visual branch, with no conversation.
head: sicnet
settings: {preset: paper, face: magface, text: none}
unit: utterance
unknown_speakers: true   # the paper's counts of utterances include speaker -1
seeds: [0, 1, 2]
rows:
  - {name: Location and body, settings: {face: none}, published: {map: 59.35}}
  - {name: Location and face, settings: {body: none}, published: {map: 60.56}}
  - {name: Body and face, settings: {location: none}, published: {map: 61.29}}
  - {name: All three, published: {map: 63.72}}
