//! A lock-free in-process cache that turns a stampede into one load.
