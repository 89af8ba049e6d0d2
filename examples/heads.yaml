# Every head, with inputs that need no manual download. docs/social.md has the commands and the results.
rows:
  - {name: random, head: random}
  - {name: bilstm, head: bilstm}
  - {name: talknet, head: talknet}
  - {name: quavf, head: quavf}
  - {name: egoadapt, head: egoadapt, settings: {pose: landmark-pose, psa: false}}
  - {name: sicnet, head: sicnet, settings: {face: clip-face}}
  - {name: social, head: social}
