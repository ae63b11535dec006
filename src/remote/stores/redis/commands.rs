//! Each request as one command: the value is at `name` and the lease at `name:lease`.
//!
//! Scripts go by `EVAL` rather than `EVALSHA`: they are short, and nothing needs loading after a
//! restart. One that needs a single key names only that, which a migrating slot always allows.

use std::time::Duration;

use redis::{Cmd, Value};

use crate::remote::Error;
use crate::remote::envelope::{DEADLINES_END, HEAD_LENGTH, placeholder};
use crate::remote::records::{self, LOG_BYTES};
use crate::remote::stores::built_in::PLACEHOLDER_KEEP;
use crate::remote::transport::{
    Claim, Found, Notice, Op, Reply, Request, RequestResult, claim_in_steps,
};

/// The end of a script that answers with `kind`, `data` and the server's replication ID. Redis
/// draws a new ID whenever it starts or is promoted. Each script reads it for itself, since behind
/// a proxy the next one may run on another server. It is left out if the user may not run `INFO`.
macro_rules! answer {
    ($kind:literal, $data:literal) => {
        concat!(
            "local info = redis.pcall('INFO', 'replication')\n",
            "return {'",
            $kind,
            "', ",
            $data,
            ", ",
            "type(info) == 'string' and info:match('master_replid:(%x+)')}"
        )
    };
}

/// The end of a script that has made its change, and sends the notice in its last two arguments.
macro_rules! announce {
    () => {
        "local sent = redis.pcall('PUBLISH', ARGV[#ARGV - 1], ARGV[#ARGV])
return type(sent) == 'table' and {'unsent', sent.err} or 1"
    };
}

const GET: &str = answer!("value", "redis.call('GET', KEYS[1])");

/// ARGV: owner, lease, seen, placeholder, its keep, the holder to oust.
const CLAIM: &str = concat!(
    "local value = redis.call('GET', KEYS[1])
local head = value and value:sub(1, 67)
local blank = not value or head:sub(1, 43) == ARGV[4]:sub(1, 43)
if not blank and head ~= ARGV[3] then ",
    answer!("value", "value"),
    " end
local holder = redis.call('GET', KEYS[2])
if holder and holder ~= ARGV[1] and holder ~= ARGV[6] then return {'busy', holder} end
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
if not value or blank and #value ~= 67 then
  head = ARGV[4]
  redis.call('SET', KEYS[1], head, 'PX', ARGV[5])
end\n",
    answer!("won", "head")
);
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

/// ARGV: owner, lease.
const SEIZE: &str =
    concat!("redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])\n", answer!("won", "''"));

/// ARGV: owner, value, keep, channel, notice.
const WRITE: &str = concat!(
    "if redis.call('GET', KEYS[2]) ~= ARGV[1] then
  return redis.call('GET', KEYS[1]) == ARGV[2] and 1 or 0
end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
redis.call('DEL', KEYS[2])\n",
    announce!()
);

/// ARGV: optionally channel and notice.
const INVALIDATE: &str =
    concat!("redis.call('DEL', unpack(KEYS))\nif #ARGV == 0 then return 1 end\n", announce!());

/// ARGV: channel, notice. It names a key only so that a proxy or a Cluster can route it.
const ANNOUNCE: &str = announce!();

/// ARGV: a fresh record, keep, whether to extend. Redis 6 has no `GT`, and there the life of an
/// invalidation's record is left alone, since it might be shortened.
const ENSURE: &str = concat!(
    "local record = redis.call('GET', KEYS[1])
if not record then
  record = ARGV[1]
  redis.call('SET', KEYS[1], record, 'PX', ARGV[2])
elseif ARGV[3] == '1' and type(redis.pcall('PEXPIRE', KEYS[1], ARGV[2], 'GT')) == 'table'
  and record:sub(1, 3) == '000' then
  redis.pcall('PEXPIRE', KEYS[1], ARGV[2])
end\n",
    answer!("value", "record")
);

/// ARGV: the next generation if there were none, keep. This is `records::next_generation`, on the
/// 15 digits before the random ones, which a Lua number holds exactly.
const ADVANCE: &str = "\
local stored = tonumber((redis.call('GET', KEYS[1]) or ''):sub(-19, -5)) or 0
local step = math.max(stored + 1, tonumber(ARGV[1]:sub(-19, -5)))
redis.call('SET', KEYS[1], string.format('%017.0f', step) .. ARGV[1]:sub(-4), 'PX', ARGV[2])
return 1";

/// ARGV: entry, keep, the log's greatest length.
const LOG: &str = "\
local log = redis.call('GET', KEYS[1])
if log then redis.call('SET', KEYS[1], (log .. ARGV[1]):sub(-ARGV[3]), 'PX', ARGV[2]) end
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

fn arguments(notice: &Notice) -> (&str, &[u8]) {
    (&notice.channel, &notice.bytes)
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
        Op::Get => script(GET, &keys[..1]),
        Op::Claim(Claim { owner, lease, seen, oust }) => (script(CLAIM, &keys).arg(token(*owner)))
            .arg(millis(*lease))
            .arg(seen)
            .arg(placeholder(*owner))
            .arg(millis(PLACEHOLDER_KEEP))
            .arg(oust.map(token))
            .take(),
        Op::Seize { owner, lease } => {
            script(SEIZE, &keys[1..]).arg(token(*owner)).arg(millis(*lease)).take()
        }
        Op::Ensure { kind, keep, extends } => {
            script(ENSURE, &keys[..1]).arg(kind.fresh()).arg(millis(*keep)).arg(extends).take()
        }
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
        Op::Write { owner, value, keep, notice } => (script(WRITE, &keys).arg(token(*owner)))
            .arg(value)
            .arg(millis(*keep))
            .arg(arguments(notice))
            .take(),
        Op::Invalidate { notice } => {
            script(INVALIDATE, &keys).arg(notice.as_ref().map(arguments)).take()
        }
        Op::Announce { notice } => script(ANNOUNCE, &keys[..1]).arg(arguments(notice)).take(),
        Op::Advance { keep } => {
            script(ADVANCE, &keys[..1]).arg(records::next_generation(b"")).arg(millis(*keep)).take()
        }
        Op::Log { tag, keep } => (script(LOG, &keys[..1]).arg(records::log_entry(*tag)))
            .arg(millis(*keep))
            .arg(LOG_BYTES)
            .take(),
    }
}

pub(super) fn reply(value: Value) -> RequestResult {
    let strange = || Error::refused("the server's answer is not one that Redis gives");
    let parts = match value {
        Value::Int(2) => return Ok(Reply::Late),
        Value::Int(done) => return Ok(Reply::Done(done == 1)),
        Value::Okay => return Ok(Reply::Done(true)),
        Value::Array(parts) => parts,
        _ => return Err(strange()),
    };
    let mut parts = parts.into_iter().map(|part| match part {
        Value::BulkString(bytes) => Some(bytes),
        _ => None,
    });
    let [kind, data, id] = [(); 3].map(|()| parts.next().flatten());
    let hex = |digits: &[u8]| u128::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let incarnation = id.and_then(|id| Some(hex(id.get(..16)?)? as u64));
    match (kind.as_deref(), data) {
        (Some(b"value"), bytes) => Ok(Reply::Value(Found { bytes, incarnation })),
        (Some(b"won"), Some(witness)) => Ok(Reply::Won { witness, incarnation }),
        (Some(b"busy"), Some(holder)) => Ok(Reply::Busy { holder: hex(&holder) }),
        (Some(b"unsent"), Some(cause)) => {
            let cause = String::from_utf8_lossy(&cause);
            Err(Error::refused(format!("the notice of a change that it made: {cause}"))
                .of_the_notice())
        }
        _ => Err(strange()),
    }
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
    let publish = |owner, value: &[u8], keep| {
        let own = Some(token(owner).into_bytes());
        let is_held = || Ok::<_, Error>(run(script(GET, &[lease_key]))?.into_found().bytes == own);
        let placeholder = placeholder(owner);
        let mut set = redis::cmd("SET");
        set.arg(name).arg(&placeholder).arg("PX").arg(millis(PLACEHOLDER_KEEP));
        let swap = script(SWAP, &[name]).arg(&placeholder).arg(value).arg(millis(keep)).take();
        let is_stored = is_held()? && run(set)?.is_done() && is_held()? && run(swap)?.is_done();
        release(owner).map(|_| Reply::Done(is_stored))
    };
    match request.op {
        Op::Claim(ref claim) => claim_in_steps(claim, &step),
        // The incarnation that counts is that of the node which has the value.
        Op::Seize { .. } => {
            run(command(request))?;
            Ok(Reply::of_claim(true, step(Op::Get)?.into_found().incarnation))
        }
        Op::Release { owner } => release(owner),
        Op::Publish { owner, ref value, keep, .. } => publish(owner, value, keep),
        Op::Write { owner, ref value, keep, ref notice } => match publish(owner, value, keep)? {
            Reply::Done(true) => step(Op::Announce { notice: notice.clone() }),
            lost => Ok(lost),
        },
        Op::Invalidate { ref notice } => {
            run(redis::cmd("DEL").arg(lease_key).take())?;
            run(script(INVALIDATE, &[name]).arg(notice.as_ref().map(arguments)).take())
        }
        Op::Get
        | Op::Ensure { .. }
        | Op::Acquire { .. }
        | Op::Renew { .. }
        | Op::Announce { .. }
        | Op::Advance { .. }
        | Op::Log { .. } => run(command(request)),
    }
}
