//! Questions about a job between its agents: those that this one has asked, and its answers to others'.

use super::node::Node;
use super::reporter::Reporter;
use crate::protocol::{Event, News};
use crate::wire::{Notice, Peer, Subject, TeamKey};
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::Instant;
use tokio::sync::oneshot;

pub struct Inquiry {
    pub peer: Peer,
    pub team: TeamKey,
    pub subject: Subject,
    /// The asker keeps the time.
    pub reply: oneshot::Sender<Value>,
}

#[derive(Default)]
pub struct Inquiries {
    open: BTreeMap<u64, Inquiry>,
    count: u64,
}

impl Inquiries {
    pub fn send(&mut self, inquiry: Inquiry, node: &mut Node) {
        self.count += 1;
        let notice = Notice::Inquiry(self.count, inquiry.subject);
        node.handle(Event::Tell(inquiry.team, inquiry.peer.clone(), Box::new(notice)));
        self.open.insert(self.count, inquiry);
    }

    pub fn attend(&mut self, node: &mut Node, reporter: &mut Reporter, now: Instant) {
        while let Some(news) = reporter.for_inquiries.pop() {
            match news {
                News::Inquiry { team, from, number, subject } => {
                    let answer = reporter.answer(node, team, subject, now);
                    node.handle(Event::Tell(team, from, Box::new(Notice::Answer(number, answer))));
                    node.settle();
                    reporter.take_news(node);
                }
                News::Answer { from, number, answer }
                    if self.open.get(&number).is_some_and(|own| own.peer == from) =>
                {
                    self.open.remove(&number).map(|own| own.reply.send(answer));
                }
                _ => {}
            }
        }
    }

    pub fn forget_abandoned(&mut self) {
        self.open.retain(|_, inquiry| !inquiry.reply.is_closed());
    }
}
