format: jb-book
root: index
parts:
  - caption: Start here
    chapters:
      - file: primer
        title: A primer on heatmaps
  - caption: Does Explainability Transfer?
    chapters:
      - file: transfer
        title: CNNs against ViTs
      - file: transfer_controls
        title: Its controls
  - caption: The wafer audit (WM-811K)
    chapters:
      - file: wafer
        title: Attention on wafer maps
      - file: wafer_controls
        title: Its controls
  - caption: BiCAM
    chapters:
      - file: bicam
        title: Evidence for and against
      - file: bicam_controls
        title: Its controls
  - caption: ASCENT-ViT
    chapters:
      - file: ascent
        title: Concepts at several scales
      - file: ascent_controls
        title: Its controls
  - caption: FaCT
    chapters:
      - file: fact
        title: Concepts that add up
      - file: fact_controls
        title: What C² rewards
  - caption: The verdict
    chapters:
      - file: metrics
        title: The metrics on trial
      - file: ledger
      - file: leaderboard
      - file: checklist
  - caption: Your turn
    chapters:
      - file: own_model
        title: Audit your own model
      - file: compare
        title: Evaluate a new method
      - file: teachers
  - caption: Manual
    chapters:
      - file: manual/running
      - file: manual/auditing
      - file: manual/inputs
      - file: manual/comparing
      - file: manual/profiles
      - file: manual/data
      - file: manual/methods
      - file: manual/training
      - file: manual/concept_heads
      - file: manual/dictionaries
      - file: manual/extending
      - file: manual/paper
      - file: manual/structure
      - file: manual/results
      - file: manual/scaling
      - file: manual/speed
      - file: manual/publishing
      - file: manual/api
  - caption: Look it up
    chapters:
      - file: notation
      - file: glossary
      - file: bibliography
