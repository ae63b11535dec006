//! The guides. Start with [Choosing settings](settings).

macro_rules! guide {
    ($name:ident) => {
        // The first definition of a link's label counts, so these replace the page's own.
        #[doc = include_str!("links.md")]
        #[doc = include_str!(concat!("../../docs/", stringify!($name), ".md"))]
        pub mod $name {}
    };
}

guide!(settings);
guide!(recipes);
guide!(loading);
guide!(backend);
guide!(eviction);
guide!(sizing);
guide!(memory);
guide!(time);
#[cfg(feature = "snapshot")]
guide!(snapshots);
guide!(migrating);
guide!(observability);
#[cfg(feature = "remote")]
guide!(fleet);
guide!(glossary);
