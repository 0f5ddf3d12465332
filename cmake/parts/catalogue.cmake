embed(fd_known_issues src/catalogue/known-issues.ini)
