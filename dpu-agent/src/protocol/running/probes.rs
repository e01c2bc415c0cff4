//! Tells a rank who is sending to it, so that its host can receive from any source.
//!
//! For one receiver and tag there are unmatched sends or waiting probes, and never both. A probe takes no message.

use crate::protocol::context::Context;
use crate::protocol::interface::{Reply, RequestId};
use dpucoll_common::Error;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::Rank;
use std::collections::{BTreeMap, BTreeSet};

/// A receiver and a tag.
type Inbox = (Rank, u64);

#[derive(Default)]
pub struct Probes {
    /// Sends whose receives have not been posted. The sender that has been served least comes first.
    unmatched: BTreeSet<(Inbox, u64, Rank)>,
    waiting: BTreeMap<Inbox, Vec<RequestId>>,
}

fn entry(id: OperationId) -> (Inbox, u64, Rank) {
    ((id.lane.receiver, id.lane.tag), id.sequence, id.lane.sender)
}

fn name(sender: Rank) -> Reply {
    Reply::Bytes(u64::from(sender.0).to_le_bytes().into())
}

impl Probes {
    /// Answers at once if a send is waiting, and otherwise when one comes.
    pub fn ask(&mut self, inbox: Inbox, request: RequestId, cx: &mut Context) {
        match self.unmatched.range((inbox, 0, Rank(0))..).next().filter(|send| send.0 == inbox) {
            Some((.., sender)) => cx.reply(request, name(*sender)),
            None => self.waiting.entry(inbox).or_default().push(request),
        }
    }

    /// A send has come whose receive has not been posted.
    pub fn note_unmatched(&mut self, id: OperationId, cx: &mut Context) {
        let send @ (inbox, _, sender) = entry(id);
        if sender != inbox.0 && self.unmatched.insert(send) {
            let waiting = self.waiting.remove(&inbox).into_iter().flatten();
            waiting.for_each(|request| cx.reply(request, name(sender)));
        }
    }

    /// Its receive has been posted.
    pub fn note_matched(&mut self, id: OperationId) {
        self.unmatched.remove(&entry(id));
    }

    /// Those of one receiver, or of all.
    pub fn fail(&mut self, receiver: Option<Rank>, cause: &Error, cx: &mut Context) {
        let is_hit = |inbox: &Inbox, _: &mut _| receiver.is_none_or(|rank| rank == inbox.0);
        let requests = self.waiting.extract_if(.., is_hit).flat_map(|(_, requests)| requests);
        requests.for_each(|request| cx.reply(request, Reply::Failed(cause.clone())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Question;
    use crate::protocol::examples::Cluster;
    use dpucoll_common::call::Call;
    use dpucoll_common::descriptor::Lane;
    use dpucoll_common::types::{DataType, Kind};

    #[test]
    fn a_probe_names_the_sender_of_its_own_tag_and_leaves_the_message() {
        let mut cluster = Cluster::with_team(&[0, 1, 2]);
        let [own, other] = [7, 8].map(|tag| cluster.ask(0, Question::Probe(tag)));
        let lane = Lane { tag: 7, sender: Rank(2), receiver: Rank(0) };
        cluster.post(2, OperationId { lane, sequence: 0 }, Call::new(Kind::Send, DataType::U8, 8));
        let again = cluster.ask(0, Question::Probe(7));
        assert_eq!([own, again].map(|request| cluster.answer(request)), [2u64.to_le_bytes(); 2]);
        assert_eq!(cluster.outcome(other), "waiting");
    }
}
