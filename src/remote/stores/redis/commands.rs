//! Each request as one command: the value is at `name` and the lease at `name:lease`.
//!
//! Scripts go by `EVAL` rather than `EVALSHA`: they are short, and nothing needs loading after a
//! restart. One that needs a single key names only that, which a migrating slot always allows.

use std::time::Duration;

use redis::{Cmd, Value};

use crate::remote::Error;
use crate::remote::envelope::{DEADLINES_END, HEAD_LENGTH, placeholder};
use crate::remote::stores::built_in::PLACEHOLDER_KEEP;
use crate::remote::transport::{Notice, Op, Reply, Request, RequestResult, claim_in_steps};

/// ARGV: owner, lease, seen, placeholder, its keep.
const CLAIM: &str = "\
local value = redis.call('GET', KEYS[1])
local head = value and value:sub(1, 67)
local blank = not value or head:sub(1, 43) == ARGV[4]:sub(1, 43)
if not blank and head ~= ARGV[3] then return value end
local holder = redis.call('GET', KEYS[2])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
if not value or blank and #value ~= 67 then
  head = ARGV[4]
  redis.call('SET', KEYS[1], head, 'PX', ARGV[5])
end
return {head}";
const _: () = assert!(HEAD_LENGTH == 67 && DEADLINES_END == 43, "the scripts spell these out");

/// ARGV: owner, lease.
const ACQUIRE: &str = "\
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1";

/// ARGV: owner, lease.
const RENEW: &str = "\
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])";

/// ARGV: owner, placeholder.
const RELEASE: &str = "\
if redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
if redis.call('GET', KEYS[1]) == ARGV[2] then redis.call('DEL', KEYS[1]) end
return redis.call('DEL', KEYS[2])";

/// ARGV: owner, value, keep, witness. A full server can refuse only a script's first write, so
/// this script and `WRITE` store the value first.
const PUBLISH: &str = "\
local held = redis.call('GET', KEYS[2]) == ARGV[1]
if not held then
  local value = redis.call('GET', KEYS[1])
  if value == ARGV[2] then return 1 end
  if not value or ARGV[4] == '' or value:sub(1, 67) ~= ARGV[4] then return 0 end
end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return held and redis.call('DEL', KEYS[2]) or 2";

/// ARGV: channel, notice, value, keep. The lease's key is optional, as in `INVALIDATE`.
const WRITE: &str = "\
redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4])
if KEYS[2] then redis.call('DEL', KEYS[2]) end
redis.call('PUBLISH', ARGV[1], ARGV[2])
return 1";

/// ARGV: channel, notice.
const INVALIDATE: &str = "\
redis.call('DEL', unpack(KEYS))
redis.call('PUBLISH', ARGV[1], ARGV[2])
return 1";

/// ARGV: mark, keep, and optionally channel and notice.
const RAISE: &str = "\
if (redis.call('GET', KEYS[1]) or '') < ARGV[1] then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
end
if ARGV[3] then redis.call('PUBLISH', ARGV[3], ARGV[4]) end
return 1";

/// ARGV: what must be stored, and optionally what replaces it and its keep.
const SWAP: &str = "\
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
if ARGV[2] then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) else redis.call('DEL', KEYS[1]) end
return 1";

/// Every value gets an expiry, so that the `volatile-*` eviction policies can reclaim it.
const MAX_KEEP: Duration = Duration::from_hours(10 * 365 * 24);

fn script(source: &str, keys: &[&str]) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(source).arg(keys.len()).arg(keys);
    command
}

fn with_notice(source: &str, keys: &[&str], notice: &Notice) -> Cmd {
    script(source, keys).arg(&*notice.channel).arg(&notice.bytes).take()
}

fn token(owner: u128) -> String {
    format!("{owner:032x}")
}

fn millis(duration: Duration) -> u64 {
    duration.min(MAX_KEEP).as_nanos().div_ceil(1_000_000) as u64
}

pub(super) fn command(Request { name, op, .. }: &Request) -> Cmd {
    let keys = [name, &*format!("{name}:lease")];
    match op {
        Op::Get => redis::cmd("GET").arg(&**name).take(),
        Op::Claim { owner, lease, seen } => (script(CLAIM, &keys).arg(token(*owner)))
            .arg(millis(*lease))
            .arg(seen)
            .arg(placeholder(*owner))
            .arg(millis(PLACEHOLDER_KEEP))
            .take(),
        Op::Acquire { owner, lease } => {
            script(ACQUIRE, &keys[1..]).arg(token(*owner)).arg(millis(*lease)).take()
        }
        Op::Renew { owner, lease } => {
            script(RENEW, &keys[1..]).arg(token(*owner)).arg(millis(*lease)).take()
        }
        Op::Release { owner } => {
            script(RELEASE, &keys).arg(token(*owner)).arg(placeholder(*owner)).take()
        }
        Op::Publish { owner, value, keep, witness } => (script(PUBLISH, &keys).arg(token(*owner)))
            .arg(value)
            .arg(millis(*keep))
            .arg(witness)
            .take(),
        Op::Invalidate { notice } => with_notice(INVALIDATE, &keys, notice),
        Op::Write { value, keep, notice } => {
            with_notice(WRITE, &keys, notice).arg(value).arg(millis(*keep)).take()
        }
        Op::Raise { mark, notice } => {
            let notice = notice.as_ref().map(|notice| (&*notice.channel, &notice.bytes));
            script(RAISE, &keys[..1]).arg(mark).arg(millis(MAX_KEEP)).arg(notice).take()
        }
    }
}

pub(super) fn reply(value: Value) -> RequestResult {
    Ok(match value {
        Value::Nil => Reply::Value(None),
        Value::BulkString(value) => Reply::Value(Some(value)),
        Value::Int(2) => Reply::Late,
        Value::Int(done) => Reply::Done(done == 1),
        Value::Okay => Reply::Done(true),
        Value::Array(ref parts) if let [Value::BulkString(witness)] = &parts[..] => {
            Reply::Won { witness: witness.clone() }
        }
        _ => return Err(Error::refused("the server's answer is not one that Redis gives")),
    })
}

/// Carries out a request with commands of one key each, which `run` sends one after another.
///
/// While a slot migrates, a value and its lease may be on different nodes, and a Cluster refuses
/// any script that names both unless both exist. Without atomic steps, order keeps an old value
/// out: an invalidation removes the lease before the value, and a publication checks its lease
/// after it has stored a placeholder, and then replaces only that.
pub(super) fn run_key_by_key(
    request: &Request,
    run: &dyn Fn(Cmd) -> RequestResult,
) -> RequestResult {
    let (name, lease_key) = (&*request.name, &*format!("{}:lease", request.name));
    let step = |op| run_key_by_key(&Request::new(&request.name, op), run);
    let release = |owner| run(script(SWAP, &[lease_key]).arg(token(owner)).take());
    let remove_lease = || run(redis::cmd("DEL").arg(lease_key).take());
    match request.op {
        Op::Claim { owner, lease, ref seen } => claim_in_steps(owner, lease, seen, &step),
        Op::Release { owner } => release(owner),
        Op::Publish { owner, ref value, keep, .. } => {
            let own = Reply::Value(Some(token(owner).into_bytes()));
            let is_held = || Ok::<_, Error>(run(redis::cmd("GET").arg(lease_key).take())? == own);
            let placeholder = placeholder(owner);
            let mut set = redis::cmd("SET");
            set.arg(name).arg(&placeholder).arg("PX").arg(millis(PLACEHOLDER_KEEP));
            let swap = script(SWAP, &[name]).arg(&placeholder).arg(value).arg(millis(keep)).take();
            let is_stored = is_held()? && run(set)?.is_done() && is_held()? && run(swap)?.is_done();
            release(owner).map(|_| Reply::Done(is_stored))
        }
        Op::Invalidate { ref notice } => {
            remove_lease()?;
            run(with_notice(INVALIDATE, &[name], notice))
        }
        Op::Write { ref value, keep, ref notice } => {
            remove_lease()?;
            run(with_notice(WRITE, &[name], notice).arg(value).arg(millis(keep)).take())
        }
        Op::Get | Op::Acquire { .. } | Op::Renew { .. } | Op::Raise { .. } => run(command(request)),
    }
}
