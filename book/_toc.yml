format: jb-book
root: index
parts:
  - caption: The trials
    chapters:
      - file: transfer
      - file: transfer_controls
      - file: wafer
      - file: wafer_controls
      - file: bicam
      - file: bicam_controls
      - file: ascent
      - file: ascent_controls
      - file: fact
      - file: fact_controls
  - caption: Your turn
    chapters:
      - file: own_model
  - caption: Manual
    chapters:
      - file: manual/running
      - file: manual/auditing
      - file: manual/profiles
      - file: manual/data
      - file: manual/methods
      - file: manual/training
      - file: manual/concept_heads
      - file: manual/dictionaries
      - file: manual/extending
      - file: manual/results
      - file: manual/scaling
      - file: manual/speed
      - file: manual/api
  - caption: Sources
    chapters:
      - file: bibliography
