//! Has the C library tell `runtime::fork` of every `fork`.

pub(crate) fn install_handlers() {
    #[cfg(all(unix, not(miri), not(target_family = "wasm")))]
    {
        use crate::runtime::fork::{before, in_child, in_parent};

        static INSTALLED: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handlers are safe functions, and cannot unwind. The one for the child only
        // writes this crate's own statics, under locks that the forking thread took beforehand.
        INSTALLED.call_once(|| unsafe {
            libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
        });
    }
}
