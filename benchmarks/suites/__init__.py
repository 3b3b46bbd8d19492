"""A suite is a module, and has a section of docs/performance.md between markers of its name. It defines:

CASES            by name, the generator functions that workers.py runs
WORKERS          how many processes share them
report(results)  the section's Markdown
summary(results) and plot(results, path), both optional

Importing a suite must not touch the GPU, nor need a package beyond JAX and this one.
"""
