//! The reads that fetch a peer's bulk frames, dealt over one or two ports.
//!
//! The first rail also carries the messages. The second is only a help: it is used once a message has crossed
//! it, and if it fails, the first repeats its reads.

use super::link::SharedQueue;
use crate::transfer::{Finished, WorkId};
use dpucoll_common::Result;
use dpucoll_common::memory::Window;
use dpucoll_common::rdma::{Connection, Event, Hub, Registry, Remote};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// A smaller chunk is not worth a registration on a second device.
const STRIPED_BYTES: usize = 16 << 10;

/// What one thread's connections on one device share.
pub struct Port {
    pub hub: Arc<Hub>,
    pub registry: Arc<Registry>,
}

impl SharedQueue for Port {
    fn wakeup_file(&self) -> BorrowedFd<'_> {
        self.hub.as_fd()
    }

    fn note_wakeup(&self) {
        self.hub.answer();
    }

    fn arm(&self) {
        self.registry.sweep();
        self.hub.arm();
    }

    fn poll(&self, stirred: &mut dyn FnMut(usize)) {
        self.hub.poll(stirred);
    }
}

pub enum Work {
    /// Of the arrival with this number.
    Read(u64),
    /// A send that must have arrived before the link hangs up, or before the second rail is used.
    Awaited,
}

pub struct Rail {
    pub pair: Connection<Work>,
    pub port: Arc<Port>,
}

/// Where a bulk frame's body is, with its key on each rail. The second is zero if it has none.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Source {
    address: u64,
    keys: [u32; 2],
}

/// A bulk frame from the other end, until it has been acknowledged.
struct Arrival {
    source: Source,
    /// `None` if the body is discarded.
    destination: Option<(Window, WorkId)>,
    is_done: bool,
}

pub struct Rails {
    pub first: Rail,
    second: Option<Rail>,
    is_second_proved: bool,
    arrivals: VecDeque<Arrival>,
    /// The number of the first arrival.
    retired: u64,
    unstarted: VecDeque<u64>,
    /// By rail, what its reads have yet to fetch.
    loads: [usize; 2],
}

impl Rails {
    pub fn new(first: Rail, mut second: Option<Rail>) -> Self {
        second.iter_mut().for_each(|rail| _ = rail.pair.send(&[], 0, Some(Work::Awaited)));
        let (arrivals, retired, unstarted, loads, is_second_proved) = Default::default();
        Self { first, second, is_second_proved, arrivals, retired, unstarted, loads }
    }

    pub fn all(&self) -> impl Iterator<Item = &Rail> {
        [&self.first].into_iter().chain(&self.second)
    }

    /// Lets the other end read `window`.
    pub fn offer(&self, window: Window) -> Result<Source> {
        let second = self.second.as_ref().filter(|_| window.len() >= STRIPED_BYTES);
        let second = second.and_then(|rail| rail.port.registry.local(window.clone()).ok());
        let Remote { address, key } = self.first.port.registry.local(window)?.remote();
        Ok(Source { address, keys: [key, second.map_or(0, |local| local.remote().key)] })
    }

    pub fn expect(&mut self, source: Source, destination: Option<(Window, WorkId)>) {
        let (number, is_done) = (self.retired + self.arrivals.len() as u64, destination.is_none());
        self.unstarted.extend((!is_done).then_some(number));
        self.arrivals.push_back(Arrival { source, destination, is_done });
    }

    /// Takes both rails' news. `other` gets all of the first's but its reads.
    pub fn take_news(&mut self, mut other: impl FnMut(Event<'_, Work>)) -> Result<()> {
        let Self { first, second, is_second_proved, arrivals, retired, loads, .. } = self;
        let mut note_read = |rail: usize, number: u64| {
            let arrival = &mut arrivals[(number - *retired) as usize];
            arrival.is_done = true;
            loads[rail] -= arrival.destination.as_ref().map_or(0, |(window, _)| window.len());
        };
        first.pair.take_news(|event| match event {
            Event::Finished(Work::Read(number)) => note_read(0, number),
            event => other(event),
        })?;
        let outcome = second.as_mut().map_or(Ok(false), |rail| {
            rail.pair.take_news(|event| match event {
                Event::Finished(Work::Read(number)) => note_read(1, number),
                _ => *is_second_proved = true,
            })
        });
        self.do_without_second_after(outcome);
        Ok(())
    }

    fn do_without_second_after<T>(&mut self, outcome: Result<T>) {
        let Err(cause) = outcome else { return };
        tracing::warn!(cause = ?cause.to_string(), "a connection goes on with one port");
        for work in
            self.second.take().map_or(Vec::new(), |rail| rail.pair.close()).into_iter().rev()
        {
            if let Work::Read(number) = work {
                self.unstarted.push_front(number);
            }
        }
    }

    /// Gives each read, in order, to the rail that has less to fetch.
    pub fn start_reads(&mut self) -> Result<()> {
        while let Some(&number) = self.unstarted.front()
            && let Arrival { source, destination: Some((window, _)), .. } =
                &self.arrivals[(number - self.retired) as usize]
        {
            let may_stripe = self.is_second_proved && source.keys[1] != 0;
            let second =
                self.second.as_mut().filter(|_| may_stripe && self.loads[1] < self.loads[0]);
            let (index, rail) = second.map_or((0, &mut self.first), |rail| (1, rail));
            if !rail.pair.can_read() {
                break;
            }
            let local = match rail.port.registry.local(window.clone()) {
                refused @ Err(_) if index == 1 => {
                    self.do_without_second_after(refused);
                    continue;
                }
                local => local?,
            };
            let remote = Remote { address: source.address, key: source.keys[index] };
            rail.pair.read(local, remote, Work::Read(number));
            self.loads[index] += window.len();
            self.unstarted.pop_front();
        }
        Ok(())
    }

    /// Finishes arrivals in their order. Returns how many, and their bytes.
    pub fn finish(&mut self, finished: &mut Vec<Finished>) -> (usize, usize) {
        let (before, mut bytes) = (self.retired, 0);
        while let Some(arrival) = self.arrivals.pop_front_if(|arrival| arrival.is_done) {
            self.retired += 1;
            if let Some((window, work)) = arrival.destination {
                bytes += window.len();
                finished.push(Finished { work, outcome: Ok(()) });
            }
        }
        ((self.retired - before) as usize, bytes)
    }

    /// Posts what is staged. Returns each rail's number of requests.
    pub fn ring(&mut self) -> Result<[usize; 2]> {
        let second = self.second.as_mut().map_or(Ok(0), |rail| rail.pair.ring());
        self.do_without_second_after(second.clone());
        Ok([self.first.pair.ring()?, second.unwrap_or(0)])
    }

    pub fn has_unstarted_reads(&self) -> bool {
        !self.unstarted.is_empty()
    }

    /// Returns the work that was never reported.
    pub fn close(self) -> impl Iterator<Item = WorkId> {
        drop((self.first, self.second));
        self.arrivals.into_iter().filter_map(|arrival| Some(arrival.destination?.1))
    }
}
