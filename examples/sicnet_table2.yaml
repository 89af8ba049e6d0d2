# Table 2 of the SICNet paper: the conversational branch, the visual one, and both.
head: sicnet
settings: {preset: paper}
seeds: [0, 1, 2]
rows:
  - {name: Conversation only, settings: {visual: false}, published: {map: 67.17}}
  - {name: Visual only, settings: {text: none}, published: {map: 63.72}}
  - {name: Both, published: {map: 68.98}}
