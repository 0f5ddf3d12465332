"""`firstdiff audit`, inside the job: it does ops again and measures. `src/analysis/audit` judges the measurements."""
