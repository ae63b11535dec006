//! The calls on one key, for a key in any form.
