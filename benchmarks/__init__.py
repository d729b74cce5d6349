"""simplensq, its peers and a bare socket, measured side by side on a real nsqd (Linux only).

    python -m benchmarks --help     measure
    python -m benchmarks.render     turn the results into the documentation's tables and chart

`cases` says what is measured and `goals` what is expected. `rounds` interleaves the contenders,
`trials` sets up one run and checks it against nsqd, and `contenders` is the code being timed.
"""
