//! A leader's part in a small blocking allreduce or barrier over the host MPI, in the rounds that agents use.
#![allow(unsafe_code)]

use super::sums::Adder;
use super::waiting;
use crate::host::{Word, array};
use crate::job::communicators::Communicator;
use crate::job::lives::Lives;
use crate::job::{Agent, Job};
use dpucoll::Result;
use dpucoll_common::call::Call;
use dpucoll_common::ensure;
use dpucoll_common::rounds::{Latency, Rounds, WIDEST};
use dpucoll_common::signature::Signature;
use dpucoll_common::types::Rank;
use smallvec::SmallVec;
use std::cell::RefCell;
use std::ptr::with_exposed_provenance_mut as pointer;

/// As far as the agents combine in the same order.
pub const SMALL_BYTES: u64 = 64 << 10;
/// A message is its sender's signature and one that differs from it, if it has heard of any, and then its sum.
const HEADER_BYTES: usize = 2 * size_of::<Signature>();
/// For each message. It is more than is expected, so that a call which disagrees can be named.
const ROOM: usize = HEADER_BYTES + SMALL_BYTES as usize;

pub struct Exchange<'a> {
    pub job: &'a Job,
    pub agent: &'static Agent,
    pub communicator: &'a Communicator,
    pub call: &'a Call,
}

impl Exchange<'_> {
    /// From this node's `sum` to the result in `output`.
    pub fn run(&self, sum: Word, output: Word) -> Result<()> {
        // Only the pages that messages reach become resident.
        thread_local!(static ROOMS: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) });
        let mut rooms = ROOMS.take().unwrap_or_else(|| vec![0; (WIDEST + 1) * ROOM]);
        let (signature, bytes) =
            (Signature::new(Rank(self.communicator.rank), self.call), self.bytes());
        rooms[..HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&[signature; 2]));
        // SAFETY: the call's buffers hold this much.
        unsafe { rooms[HEADER_BYTES..][..bytes].as_mut_ptr().copy_from(pointer(sum), bytes) };
        let own = match self.go_through_rounds(&mut rooms) {
            Ok(own) => &rooms[own * ROOM..][..HEADER_BYTES + bytes],
            Err(error) => {
                // MPI may still be using them.
                std::mem::forget(rooms);
                return Err(error);
            }
        };
        let [first, second] = header(own);
        signature.compare(&first).and(signature.compare(&second))?;
        // SAFETY: as above.
        unsafe { own[HEADER_BYTES..].as_ptr().copy_to(pointer(output), bytes) };
        ROOMS.set(Some(rooms));
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.call.count as usize * self.call.dtype.size()
    }

    /// This node's sum is in the first room. Returns the one that has the result.
    fn go_through_rounds(&self, rooms: &mut [u8]) -> Result<usize> {
        let Self { communicator, call, .. } = self;
        let (node, nodes) =
            (communicator.members.nodes[communicator.rank as usize], communicator.layout().nodes);
        let rounds = match communicator.tiers.as_ref() {
            Some(tiers) if self.bytes() as u64 <= Latency::BYTES_OF_A_MESSAGE => tiers.rounds,
            _ => Rounds::new(nodes, self.job.network.latency.for_bytes(self.bytes() as u64)),
        };
        let (adder, mut own) = (Adder::new(call.dtype, call.op, communicator.size()), 0);
        for round in rounds.all() {
            let mut free = (0..=WIDEST).filter(|room| *room != own);
            let room_for =
                |from| (from, if from == node { own } else { free.next().unwrap_or(own) });
            let sources: SmallVec<[_; WIDEST]> =
                rounds.sources(node, round).into_iter().map(room_for).collect();
            self.swap(rooms, node, own, rounds.targets(node, round), &sources)?;
            let combine = |first, second, _| {
                combine(rooms, [first * ROOM, second * ROOM], self.bytes(), adder);
                first
            };
            own = rounds.fold(round, sources, combine).unwrap_or(own);
        }
        Ok(own)
    }

    /// Sends what this node has in its room to `targets`, and receives from `sources` into theirs.
    fn swap(
        &self,
        rooms: &mut [u8],
        node: u32,
        own: usize,
        targets: impl Iterator<Item = u32>,
        sources: &[(u32, usize)],
    ) -> Result<()> {
        let (members, job, start) = (&self.communicator.members, self.job, array(rooms));
        let tags = self.communicator.tiers.as_ref().map_or(&[][..], |tiers| &tiers.tags);
        let tag = |node: u32| {
            tags.get(members.tag_place(members.leaders[node as usize])).copied().unwrap_or(0)
        };
        let leader = |node: u32| members.ranks[members.leaders[node as usize] as usize];
        let mut requests = SmallVec::<[(u32, Option<Word>); WIDEST]>::new();
        for &(from, room) in sources.iter().filter(|(from, _)| *from != node) {
            // SAFETY: it is one of the rooms, which are kept until every request has completed, or else for ever.
            requests.push((from, unsafe {
                job.receive(start + room * ROOM, ROOM, leader(from), tag(node))
            }));
        }
        let (message, bytes) = (start + own * ROOM, HEADER_BYTES + self.bytes());
        // SAFETY: as above.
        requests.extend(
            targets.map(|to| (to, unsafe { job.send(message, bytes, leader(to), tag(to)) })),
        );
        let mut lives = Lives::default();
        let mut check_lives = || lives.check(self.communicator, self.agent, self.call.kind);
        for (other, request) in requests.iter_mut().rev() {
            let is_done = match request {
                Some(request) => waiting::for_host(request, &mut check_lives)?,
                None => false,
            };
            ensure!(
                is_done,
                RankLost,
                "MPI cannot reach rank {} of MPI_COMM_WORLD",
                leader(*other)
            );
        }
        Ok(())
    }
}

fn header(message: &[u8]) -> [Signature; 2] {
    bytemuck::pod_read_unaligned(&message[..HEADER_BYTES])
}

/// Into the first of two messages. Calls that disagree go on to the end, so that every leader hears of it.
fn combine(rooms: &mut [u8], [first, second]: [usize; 2], bytes: usize, adder: Option<Adder>) {
    let [[own, known], [other, rumoured]] = [first, second].map(|start| header(&rooms[start..]));
    let odd =
        [known, other, rumoured].into_iter().find(|it| it.common_words() != own.common_words());
    if let Some(odd) = odd {
        rooms[first..][..HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&[own, odd]));
    } else if let Some(adder) = adder {
        adder.add(rooms, first + HEADER_BYTES..first + HEADER_BYTES + bytes, second + HEADER_BYTES);
    }
}
