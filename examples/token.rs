//! Caches an access token for as long as its issuer says, and replaces it once if it is revoked.
//!
//! ```text
//! cargo run --example token
//! ```

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use herdless::{Cache, MockClock};

const CALLERS: usize = 500;
const LIFETIME: Duration = Duration::from_secs(3600);
/// A token must not run out on its way to the server.
const MARGIN: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq)]
struct Token {
    serial: u64,
    expires_in: Duration,
}

/// Stands in for an identity provider, and for the API that checks its tokens.
#[derive(Default)]
struct Provider {
    issued: AtomicU64,
    revoked: AtomicU64,
}

impl Provider {
    fn issue(&self) -> Result<Token> {
        thread::sleep(Duration::from_millis(40));
        Ok(Token { serial: self.issued.fetch_add(1, SeqCst) + 1, expires_in: LIFETIME })
    }

    fn revoke_all(&self) {
        self.revoked.store(self.issued.load(SeqCst), SeqCst);
    }

    fn accepts(&self, token: &Token) -> bool {
        thread::sleep(Duration::from_millis(10));
        token.serial > self.revoked.load(SeqCst)
    }
}

fn call_api(tokens: &Cache<String, Token>, provider: &Provider, scope: &str) -> Result<()> {
    let token = tokens.get_or_load(scope, || provider.issue())?;
    if !provider.accepts(&token) {
        // A plain `invalidate` could throw away the replacement that another caller has fetched.
        tokens.invalidate_if(scope, |cached| *cached == token);
        let token = tokens.get_or_load(scope, || provider.issue())?;
        ensure!(provider.accepts(&token), "a new token was rejected too");
    }
    Ok(())
}

fn main() -> Result<()> {
    // Lets this program skip an hour. A real one leaves the clock alone.
    let clock = MockClock::new();
    let tokens = Cache::builder(100)
        .ttl_from(|_scope, token: &Token| Some(token.expires_in.saturating_sub(MARGIN)))
        .clock(clock.clone())
        .build()?;
    let provider = Provider::default();

    let rush = |when: &str| -> Result<()> {
        let before = provider.issued.load(SeqCst);
        thread::scope(|scope| {
            let call = || call_api(&tokens, &provider, "billing");
            let callers: Vec<_> = (0..CALLERS).map(|_| scope.spawn(call)).collect();
            callers.into_iter().try_for_each(|caller| caller.join().expect("a caller panicked"))
        })?;
        let issued = provider.issued.load(SeqCst) - before;
        println!("{when:<26} {CALLERS} calls, tokens issued: {issued}");
        Ok(())
    };

    rush("at the start")?;
    clock.advance(LIFETIME / 2);
    rush("half way through its life")?;
    clock.advance(LIFETIME / 2 - MARGIN);
    rush("just before it expires")?;
    provider.revoke_all();
    rush("after it is revoked")
}
