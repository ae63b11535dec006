//! Two versions of a crate, chosen by `--cfg new`. The comparison must report each module whose
//! name begins with `breaks_`, and no other.
#![allow(unused)]

macro_rules! changes {
    ($($name:ident { $($old:tt)* } => { $($new:tt)* })*) => {$(
        #[cfg(not(new))]
        pub mod $name { $($old)* }
        #[cfg(new)]
        pub mod $name { $($new)* }
    )*};
}

changes! {
    breaks_by_removal { pub fn f() {} } => {}
    breaks_by_privacy { pub struct S; impl S { pub fn f() {} } } => { pub struct S; impl S { fn f() {} } }
    breaks_by_input { pub fn f(_: u32) {} } => { pub fn f(_: u64) {} }
    breaks_by_mutability { pub fn f(_: &u32) {} } => { pub fn f(_: &mut u32) {} }
    breaks_by_output { pub fn f() -> Option<u8> { None } } => { pub fn f() -> Option<i8> { None } }
    breaks_by_parameter { pub fn f<A>() {} } => { pub fn f<A, B>() {} }
    breaks_by_bound { pub fn f<A>(_: A) {} } => { pub fn f<A: Clone>(_: A) {} }
    breaks_by_closure { pub fn f(_: impl FnOnce()) {} } => { pub fn f(_: impl Fn()) {} }
    breaks_by_size { pub fn f<A: ?Sized>(_: &A) {} } => { pub fn f<A>(_: &A) {} }
    breaks_by_const { pub const fn f() {} } => { pub fn f() {} }
    breaks_by_async { pub fn f() {} } => { pub async fn f() {} }
    breaks_by_impl_bound { pub struct S<A>(A); impl<A> S<A> { pub fn f() {} } }
        => { pub struct S<A>(A); impl<A: Send> S<A> { pub fn f() {} } }
    breaks_by_trait_impl { #[derive(Clone)] pub struct S; } => { pub struct S; }
    breaks_by_auto_trait { pub struct S(u8); } => { pub struct S(std::cell::Cell<u8>); }
    breaks_by_auto_bound { pub struct S<A>(Box<A>); } => { pub struct S<A>(std::sync::Arc<A>); }
    breaks_by_variant { pub enum E { A } } => { pub enum E { A, B } }
    breaks_by_payload { pub enum E { A(u8) } } => { pub enum E { A(u16) } }
    breaks_by_opening { pub enum E { A } } => { #[non_exhaustive] pub enum E { A } }
    breaks_by_field { pub struct S { pub a: u8 } } => { pub struct S { pub a: u8, b: u8 } }
    breaks_by_required_method { pub trait T {} } => { pub trait T { fn f(&self); } }
    breaks_by_supertrait { pub trait T {} } => { pub trait T: Send {} }

    adds_a_function {} => { pub fn f() {} }
    adds_a_provided_method { pub trait T {} } => { pub trait T { fn f(&self) {} } }
    adds_a_variant { #[non_exhaustive] pub enum E { A } } => { #[non_exhaustive] pub enum E { A, B } }
    loosens_a_bound { pub fn f<A: Clone + Send>(_: &A) {} } => { pub fn f<A>(_: &A) where A: Send + ?Sized {} }
    loosens_an_argument { pub fn f(_: impl Clone + Send) {} } => { pub fn f(_: impl Send) {} }
    moves_a_destructor { pub struct S(u8); impl Drop for S { fn drop(&mut self) {} } } => { pub struct S(Box<u8>); }
    moves_a_type { pub struct S; } => { mod inner { pub struct S; } pub use inner::*; }
    spells_out_a_future { pub async fn f() -> u8 { 0 } } => { pub fn f() -> impl Future<Output = u8> { async { 0 } } }
}
