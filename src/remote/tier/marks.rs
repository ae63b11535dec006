//! A mark is the time at which a tag or the whole namespace was last invalidated everywhere. It
//! lies in the store, and a shared value is of use only if its load began after all of its marks.

use std::collections::HashMap;

use super::Namespace;
use super::notices::NoticeComposer;
use crate::remote::envelope::{UnixNanos, unix_now};
use crate::remote::transport::{Batch, Op, Pending, Priority, Request, RequestResult, Transport};
use crate::remote::{Error, name};

/// The requests that invalidate `tag` as of now, or with `None` the whole namespace.
pub(super) fn raise(
    transport: &Transport,
    namespace: &str,
    notices: &NoticeComposer,
    tag: Option<&str>,
) -> Vec<Request> {
    // Of one length, so that the server can compare them as text.
    let mark = format!("{:020}", unix_now());
    let request = |name: String, server, notice| Request {
        name: name.into(),
        op: Op::Raise { mark: mark.clone(), notice },
        server,
    };
    let main = |server| request(name::mark(namespace, tag), server, Some(notices.about_tag(tag)));
    let mut requests: Vec<_> = transport.mark_servers().into_iter().map(main).collect();
    if has_spares(transport, tag) {
        requests.extend(name::spare_marks(namespace).map(|name| request(name, None, None)));
    }
    requests
}

/// Every shared hit needs the namespace's mark. On a Cluster it has copies in other slots, so that
/// the failure of its node does not cost the other nodes' keys.
fn has_spares(transport: &Transport, tag: Option<&str>) -> bool {
    tag.is_none() && transport.driver.is_cluster()
}

/// Reads a copy of the namespace's mark from a node other than the one that failed with `error`.
async fn read_spare(namespace: &Namespace, error: Error) -> RequestResult {
    let transport = &namespace.fleet.transport;
    let (mut batch, failed) = (transport.batch(), transport.driver.server_of(&namespace.mark_name));
    let reads: Vec<_> = name::spare_marks(&namespace.name)
        .filter(|name| transport.driver.server_of(name) != failed)
        .map(|name| batch.add(Request::new(&name.into(), Op::Get), Priority::FollowUp))
        .collect();
    drop(batch);
    for read in reads {
        if let Ok(reply) = read.await {
            return Ok(reply);
        }
    }
    Err(error)
}

/// The server to ask, and the tag if there is one.
type MarkId = (Option<usize>, Option<Box<str>>);

/// The marks that one call needs, each read once.
#[derive(Default)]
pub(super) struct Marks {
    pending: HashMap<MarkId, Pending>,
    /// 0 for a mark that does not exist.
    read: HashMap<MarkId, Result<UnixNanos, Error>>,
}

/// The marks that concern one value.
pub(super) struct MarkIds(Vec<MarkId>);

impl Marks {
    /// Asks for the marks that concern the entry `name`, if it has these tags.
    pub fn request<'a>(
        &mut self,
        namespace: &Namespace,
        batch: &mut Batch,
        name: &str,
        tags: impl IntoIterator<Item = &'a str>,
    ) -> MarkIds {
        let server = namespace.fleet.transport.mark_server(name);
        let tags = tags.into_iter().map(|tag| Some(tag.into()));
        let ids: Vec<MarkId> = [None].into_iter().chain(tags).map(|tag| (server, tag)).collect();
        for id in &ids {
            let is_read = self.read.get(id).is_some_and(Result::is_ok);
            if !is_read && !self.pending.contains_key(id) {
                let name = match id.1.as_deref() {
                    None => namespace.mark_name.clone(),
                    tag => name::mark(&namespace.name, tag).into(),
                };
                let request = Request { name, op: Op::Get, server };
                self.pending.insert(id.clone(), batch.add(request, Priority::FollowUp));
            }
        }
        MarkIds(ids)
    }

    /// The latest of the marks.
    pub async fn latest(
        &mut self,
        namespace: &Namespace,
        ids: &MarkIds,
    ) -> Result<UnixNanos, Error> {
        let mut latest = 0;
        for id in &ids.0 {
            if let Some(pending) = self.pending.remove(id) {
                let outcome = match pending.await {
                    Err(error) if has_spares(&namespace.fleet.transport, id.1.as_deref()) => {
                        read_spare(namespace, error).await
                    }
                    outcome => outcome,
                };
                self.read.insert(id.clone(), outcome.map(|reply| parse(reply.into_value())));
            }
            latest = latest.max(self.read[id].clone()?);
        }
        Ok(latest)
    }
}

fn parse(stored: Option<Vec<u8>>) -> UnixNanos {
    stored.and_then(|digits| str::from_utf8(&digits).ok()?.parse().ok()).unwrap_or(0)
}
