//! The standard atomics, each as one 64-bit word of the backend.

use std::marker::PhantomData;
use std::sync::atomic::Ordering;

use crate::backend::Word;

pub type AtomicBool = Atomic<bool>;
pub type AtomicI64 = Atomic<i64>;
pub type AtomicPtr<T> = Atomic<*mut T>;
pub type AtomicU8 = Atomic<u8>;
pub type AtomicU16 = Atomic<u16>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicUsize = Atomic<usize>;

pub struct Atomic<T>(Word, PhantomData<fn(T) -> T>);

pub trait Bits: Copy {
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

impl Bits for bool {
    fn to_bits(self) -> u64 {
        self.into()
    }

    fn from_bits(bits: u64) -> Self {
        bits != 0
    }
}

impl<T> Bits for *mut T {
    fn to_bits(self) -> u64 {
        self.expose_provenance() as u64
    }

    fn from_bits(bits: u64) -> Self {
        std::ptr::with_exposed_provenance_mut(bits as usize)
    }
}

impl<T: Bits + Default> Default for Atomic<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Bits> Atomic<T> {
    pub fn new(value: T) -> Self {
        Self(Word::new(value.to_bits()), PhantomData)
    }

    pub fn load(&self, order: Ordering) -> T {
        T::from_bits(self.0.load(order))
    }

    /// A swap, because loom leaves a plain store unordered with a racing
    /// read-modify-write, and then lets later ones read either.
    pub fn store(&self, value: T, order: Ordering) {
        self.swap(value, order);
    }

    pub fn swap(&self, value: T, order: Ordering) -> T {
        self.modify(Operation::Swap, value, order)
    }

    pub fn compare_exchange(&self, old: T, new: T, won: Ordering, lost: Ordering) -> Result<T, T> {
        let result = self.0.compare_exchange(old.to_bits(), new.to_bits(), won, lost);
        result.map(T::from_bits).map_err(T::from_bits)
    }

    pub fn try_update(
        &self,
        won: Ordering,
        lost: Ordering,
        mut change: impl FnMut(T) -> Option<T>,
    ) -> Result<T, T> {
        let mut seen = self.load(lost);
        while let Some(new) = change(seen) {
            match self.compare_exchange(seen, new, won, lost) {
                Ok(old) => return Ok(old),
                Err(now) => seen = now,
            }
        }
        Err(seen)
    }

    pub fn update(&self, won: Ordering, lost: Ordering, mut change: impl FnMut(T) -> T) -> T {
        let (Ok(old) | Err(old)) = self.try_update(won, lost, |seen| Some(change(seen)));
        old
    }

    fn modify(&self, operation: Operation, operand: T, order: Ordering) -> T {
        T::from_bits(self.0.modify(operation, operand.to_bits(), order))
    }
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        /// In the top bits, so that a narrow integer wraps as it should.
        impl Bits for $int {
            fn to_bits(self) -> u64 {
                (self as u64) << (64 - Self::BITS)
            }

            fn from_bits(bits: u64) -> Self {
                (bits >> (64 - Self::BITS)) as Self
            }
        }

        operations!([$int] fetch_add Add, fetch_sub Sub, fetch_or Or, fetch_and And);
    )*};
}

macro_rules! operations {
    ([$int:ty] $($name:ident $operation:ident),*) => {
        impl Atomic<$int> {$(
            pub fn $name(&self, operand: $int, order: Ordering) -> $int {
                self.modify(Operation::$operation, operand, order)
            }
        )*}
    };
}

integers!(u8, u16, u32, u64, usize, i64);
operations!([u64] fetch_min Min, fetch_max Max);
operations!([usize] fetch_min Min, fetch_max Max);

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Swap,
    Add,
    Sub,
    Or,
    And,
    Min,
    Max,
}

impl Operation {
    pub fn apply(self, old: u64, operand: u64) -> u64 {
        match self {
            Self::Swap => operand,
            Self::Add => old.wrapping_add(operand),
            Self::Sub => old.wrapping_sub(operand),
            Self::Or => old | operand,
            Self::And => old & operand,
            Self::Min => old.min(operand),
            Self::Max => old.max(operand),
        }
    }
}
