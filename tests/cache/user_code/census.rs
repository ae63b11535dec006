//! Counts objects in and out.

use std::sync::{Arc, Mutex};

/// How often each token has been dropped.
#[derive(Clone, Debug, Default)]
pub struct Census(Arc<Mutex<Vec<u32>>>);

impl Census {
    pub fn token(&self) -> Token {
        let mut drops = self.0.lock().unwrap();
        drops.push(0);
        Token { census: self.clone(), index: drops.len() - 1 }
    }

    pub fn alive(&self) -> usize {
        self.0.lock().unwrap().iter().filter(|drops| **drops == 0).count()
    }

    #[track_caller]
    pub fn assert_none_dropped_twice(&self) {
        let most_drops = self.0.lock().unwrap().iter().copied().max();
        assert_eq!(most_drops, Some(1));
    }

    #[track_caller]
    pub fn assert_each_dropped_once(&self) {
        self.assert_none_dropped_twice();
        assert_eq!(self.alive(), 0, "leaked");
    }
}

/// A clone is a new token.
#[derive(Debug)]
pub struct Token {
    census: Census,
    index: usize,
}

impl Clone for Token {
    fn clone(&self) -> Self {
        self.census.token()
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.census.0.lock().unwrap()[self.index] += 1;
    }
}
