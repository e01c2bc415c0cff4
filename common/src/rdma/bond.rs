//! A connection over one port or two, which lasts for as long as either works.
//!
//! Each port is a *rail*, with a queue pair of its own. Messages and writes go on one rail, and reads on whichever
//! has less to fetch. A rail is in one of these states:
//!
//! - *Up*: it is used.
//! - *Down*: it has failed, or has been silent for a while in which the other answered. What it had not finished is
//!   done again on the other, and the other end is told.
//! - *Offered*: the leading end has made a new queue pair for it, and waits for the other end's.
//! - *On trial*: it is connected, and is up once a probe has crossed it.
//!
//! The last rail that is connected is never given up for its silence, so two ports are as patient as one.

use super::connection::Unfinished;
use super::numbering::{Label, Numbering, is_numbered};
use super::{
    Access, Connection, Endpoint, Endpoints, Event, Hub, OpenPort, Registry, Remote, Shape,
};
use crate::error::Context;
use crate::memory::Window;
use crate::{Error, ErrorKind, Result, ensure, error};
use rustix::event::epoll;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The rails are probed this often in the time that the link may be silent.
const ROUNDS: u32 = 16;
const SILENT_ROUNDS: u32 = 4;

/// What connections on one device share.
pub struct Queues {
    pub hub: Arc<Hub>,
    pub registry: Arc<Registry>,
}

/// A port, and the queues to use on it.
pub struct Way {
    pub place: OpenPort,
    pub queues: Arc<Queues>,
}

/// A read or a write. The other end's memory has a key for each rail, or zero where it has none.
pub struct RemoteCopy<T> {
    pub window: Window,
    pub address: u64,
    pub keys: [u32; 2],
    pub token: T,
}

enum Work<T> {
    Read(RemoteCopy<T>),
    Write(RemoteCopy<T>),
    Send(T),
    Probe,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Up,
    Down,
    Offered,
    OnTrial,
}

/// What the ends tell each other of a rail.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Control {
    rail: u32,
    generation: u32,
    /// The sender's new one, or zero if that generation is down.
    queue_pair: u32,
    first_packet: u32,
}

struct Rail<T> {
    way: Way,
    pair: Option<Connection<Work<T>>>,
    theirs: Option<Endpoint>,
    state: State,
    /// How many queue pairs it has had before.
    generation: u32,
    /// What its reads have yet to fetch.
    load: usize,
    is_probed: bool,
    /// Its pair's progress at the last round, and for how many rounds that has been so.
    silence: (u64, u32),
    /// For the next turn to act on.
    failure: Option<Error>,
}

pub struct Bond<T> {
    /// `None` for one that it never had, or whose device has gone.
    rails: [Option<Rail<T>>; 2],
    /// The rail for messages and writes.
    primary: usize,
    shape: Shape,
    leads: bool,
    label: Option<usize>,
    numbering: Numbering,
    /// Messages that have their numbers, and wait for room.
    backlog: VecDeque<(Vec<u8>, u32, Option<Work<T>>)>,
    controls: VecDeque<Control>,
    reads: VecDeque<RemoteCopy<T>>,
    writes: VecDeque<RemoteCopy<T>>,
    /// `None` if it has had only one rail.
    next_round: Option<Instant>,
    patience: Duration,
    /// Copies whose memory could not be registered, for the caller to take.
    pub refused: Vec<(T, Error)>,
}

/// Becomes readable on the first completion after `arm`.
pub enum Bell {
    One(Arc<Hub>),
    Either(OwnedFd),
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::One(hub) => hub.as_fd(),
            Self::Either(file) => file.as_fd(),
        }
    }
}

impl<T> Work<T> {
    fn into_token(self) -> Option<T> {
        match self {
            Self::Read(copy) | Self::Write(copy) => Some(copy.token),
            Self::Send(token) => Some(token),
            Self::Probe => None,
        }
    }
}

impl<T> Rail<T> {
    fn is_connected(&self) -> bool {
        matches!(self.state, State::Up | State::OnTrial) && self.failure.is_none()
    }

    fn open(&mut self, shape: Shape, label: Option<usize>) -> Result<Endpoint> {
        let pair = self.pair.insert(Connection::new(&self.way.queues.hub, &self.way.place, shape)?);
        label.inspect(|label| pair.set_label(*label));
        Ok(pair.endpoint())
    }

    fn connect(&mut self, theirs: Endpoint) -> Result<()> {
        self.pair.as_mut().map_or(Ok(()), |pair| pair.connect(&theirs))?;
        (self.theirs, self.state) = (Some(theirs), State::OnTrial);
        self.probe();
        Ok(())
    }

    fn probe(&mut self) {
        if let Some(pair) = self.pair.as_mut().filter(|pair| !self.is_probed && pair.has_room(1)) {
            pair.probe(Work::Probe);
            self.is_probed = true;
        }
    }
}

impl<T> Bond<T> {
    /// One end `leads`: it is the one that offers a rail again.
    pub fn new(
        first: Way,
        second: Option<Way>,
        mut shape: Shape,
        leads: bool,
    ) -> Result<(Self, Endpoints)> {
        if second.is_some() {
            // For probes. What the other end can reach is still up to each region.
            shape.access = Access::ReadWrite;
        }
        let patience = first.place.settings.patience();
        let open = |way| {
            let (pair, theirs, generation, load, is_probed, silence, failure) = Default::default();
            let mut rail = Rail {
                way,
                pair,
                theirs,
                state: State::Offered,
                generation,
                load,
                is_probed,
                silence,
                failure,
            };
            rail.open(shape, None).map(|endpoint| (rail, endpoint))
        };
        let (first, own) = open(first)?;
        let (second, spare) = second.and_then(|way| open(way).ok()).unzip();
        let (label, numbering, backlog, controls, reads, writes, next_round, refused) =
            Default::default();
        let rails = [Some(first), second];
        let bond = Self {
            rails,
            primary: 0,
            shape,
            leads,
            label,
            numbering,
            backlog,
            controls,
            reads,
            writes,
            next_round,
            patience,
            refused,
        };
        Ok((bond, (own, spare)))
    }

    pub fn connect(&mut self, (theirs, spare): Endpoints) -> Result<()> {
        if let Some(Rail { pair: Some(pair), theirs: known, state, .. }) = &mut self.rails[0] {
            pair.connect(&theirs)?;
            (*known, *state) = (Some(theirs), State::Up);
        }
        self.rails[1].take_if(|rail| spare.is_none_or(|spare| rail.connect(spare).is_err()));
        self.next_round = self.rails[1].as_ref().map(|_| Instant::now());
        Ok(())
    }

    /// How often `tend` is due. If it is, the bond itself notices an end that has fallen silent.
    pub fn round_time(&self) -> Option<Duration> {
        self.next_round.map(|_| self.patience / ROUNDS)
    }

    /// By rail.
    pub fn ways(&self) -> impl Iterator<Item = (usize, &Way)> {
        self.rails.iter().enumerate().filter_map(|(index, rail)| Some((index, &rail.as_ref()?.way)))
    }

    /// Whether the first rail still has the queue pair that it started with.
    pub fn has_first_pair(&self) -> bool {
        self.rails[0].as_ref().is_some_and(|rail| rail.state == State::Up && rail.generation == 0)
    }

    pub fn ports_up(&self) -> usize {
        self.rails.iter().flatten().filter(|rail| rail.state == State::Up).count()
    }

    /// For a bond whose hubs are its own.
    pub fn bell(&self) -> Result<Bell> {
        let hubs: Vec<_> = self.ways().map(|(_, way)| &way.queues.hub).collect();
        if let [hub] = hubs[..] {
            return Ok(Bell::One(hub.clone()));
        }
        let either = epoll::create(epoll::CreateFlags::CLOEXEC).and_then(|file| {
            let add = |hub: &&Arc<Hub>| {
                epoll::add(&file, hub, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            };
            hubs.iter().try_for_each(add).map(|()| Bell::Either(file))
        });
        either.or_fail(ErrorKind::System, "cannot watch two RDMA ports")
    }

    pub fn arm(&self) {
        self.ways().for_each(|(_, way)| way.queues.hub.arm());
    }

    pub fn answer_bell(&self) {
        self.ways().for_each(|(_, way)| way.queues.hub.answer());
    }

    /// What its hubs' `poll` is to call it.
    pub fn set_label(&mut self, label: usize) {
        self.label = Some(label);
        self.rails
            .iter()
            .flatten()
            .flat_map(|rail| &rail.pair)
            .for_each(|pair| pair.set_label(label));
    }

    fn primary(&mut self) -> Option<&mut Connection<Work<T>>> {
        self.rails[self.primary].as_mut()?.pair.as_mut()
    }

    pub fn can_send(&mut self) -> bool {
        self.backlog.is_empty() && self.primary().is_some_and(|pair| pair.can_send(true))
    }

    /// Only if it `can_send`. Sends as much of `body` as one message takes, and returns how much that was.
    pub fn send(&mut self, body: &[u8], byte: u8, token: Option<T>) -> usize {
        let note = self.numbering.next(Label::Callers(byte));
        self.primary().map_or(0, |pair| pair.send(body, note, token.map(Work::Send)))
    }

    pub fn read(&mut self, copy: RemoteCopy<T>) {
        self.reads.push_back(copy);
    }

    pub fn write(&mut self, copy: RemoteCopy<T>) {
        self.writes.push_back(copy);
    }

    /// Whether a turn would find something to do even with no news.
    pub fn has_waiting_work(&self) -> bool {
        !(self.backlog.is_empty() && self.reads.is_empty() && self.writes.is_empty())
            || self.rails.iter().flatten().any(|rail| rail.failure.is_some())
    }

    /// The rail that is to make a copy.
    fn rail_for(&self, copy: &RemoteCopy<T>, is_read: bool) -> Result<usize> {
        let usable = [self.primary, 1 - self.primary].into_iter().filter_map(|index| {
            let rail = self.rails[index].as_ref().filter(|_| copy.keys[index] != 0)?;
            (index == self.primary || rail.state == State::Up)
                .then_some((index, if is_read { rail.load } else { 0 }))
        });
        let none =
            || error!(NodeLost, "the memory is not registered on the RDMA port that is left");
        usable.min_by_key(|(_, load)| *load).map(|(index, _)| index).ok_or_else(none)
    }

    fn start_copies(&mut self, is_read: bool) {
        while let Some(mut copy) =
            if is_read { &mut self.reads } else { &mut self.writes }.pop_front()
        {
            let index = match self.rail_for(&copy, is_read) {
                Ok(index) => index,
                Err(error) => {
                    self.refused.push((copy.token, error));
                    continue;
                }
            };
            let has_room =
                |pair: &Connection<_>| if is_read { pair.can_read() } else { pair.has_room(1) };
            let waiting = if is_read { &mut self.reads } else { &mut self.writes };
            let Some(Rail { pair: Some(pair), way, load, .. }) =
                self.rails[index].as_mut().filter(|rail| rail.pair.as_ref().is_some_and(has_room))
            else {
                return waiting.push_front(copy);
            };
            let remote = Remote { address: copy.address, key: copy.keys[index] };
            match way.queues.registry.local(copy.window.clone()) {
                Ok(local) if is_read => {
                    *load += copy.window.len();
                    pair.read(local, remote, Work::Read(copy));
                }
                Ok(local) => pair.write(local, remote, Work::Write(copy)),
                Err(_) if copy.keys[1 - index] != 0 && self.next_round.is_some() => {
                    copy.keys[index] = 0;
                    waiting.push_front(copy);
                }
                Err(error) => self.refused.push((copy.token, error)),
            }
        }
    }

    /// Posts what waits. Returns each rail's number of requests.
    pub fn ring(&mut self) -> Result<[usize; 2]> {
        while let Some((body, note, token)) = self.backlog.front_mut()
            && let Some(Rail { pair: Some(pair), .. }) = &mut self.rails[self.primary]
            && pair.can_send(true)
            && pair.send_whole(body, *note, token)
        {
            self.backlog.pop_front();
        }
        self.start_copies(false);
        self.start_copies(true);
        let mut counts = [0; 2];
        for (rail, count) in self.rails.iter_mut().zip(&mut counts) {
            let Some(Rail { pair: Some(pair), failure, .. }) = rail else { continue };
            match pair.ring() {
                Ok(requests) => *count = requests,
                Err(cause) if self.next_round.is_none() => return Err(cause),
                Err(cause) => *failure = Some(cause),
            }
        }
        Ok(counts)
    }

    /// Polls its hubs, and then does what `take_news` does.
    pub fn poll(&mut self, report: impl FnMut(Event<'_, T>)) -> Result<()> {
        self.ways().for_each(|(_, way)| way.queues.hub.poll(|_| ()));
        self.take_news(report)
    }

    /// Reports what its hubs have found for it. A message's note is its sender's byte. After an error, `close` it.
    pub fn take_news(&mut self, mut report: impl FnMut(Event<'_, T>)) -> Result<()> {
        for index in [self.primary, 1 - self.primary] {
            let Self { rails, numbering, controls, .. } = self;
            let Some(Rail { pair: Some(pair), state, load, is_probed, failure, .. }) =
                &mut rails[index]
            else {
                continue;
            };
            let outcome = pair.take_news(|event| {
                match &event {
                    Event::Finished(Work::Read(copy)) => *load -= copy.window.len(),
                    Event::Finished(Work::Probe) => (*state, *is_probed) = (State::Up, false),
                    _ => {}
                }
                pass_on(event, numbering, controls, &mut report)
            });
            if let Some(cause) = outcome.err().or(failure.take()) {
                let has_other = self.rails[1 - index].as_ref().is_some_and(Rail::is_connected);
                if !has_other || cause.kind() != ErrorKind::NodeLost {
                    return Err(cause);
                }
                self.take_down(index, &mut report);
                self.tell(index, None);
            }
        }
        while let Some(control) = self.controls.pop_front() {
            self.obey(control, &mut report)?;
        }
        Ok(())
    }

    fn tell(&mut self, rail: usize, own: Option<Endpoint>) {
        let generation = self.rails[rail].as_ref().map_or(u32::MAX, |rail| rail.generation);
        let [queue_pair, first_packet] =
            own.map_or([0; 2], |own| [own.queue_pair, own.first_packet]);
        let control = Control { rail: rail as u32, generation, queue_pair, first_packet };
        self.backlog.push_back((
            bytemuck::bytes_of(&control).into(),
            self.numbering.next(Label::Control),
            None,
        ));
    }

    /// Ends a rail's queue pair, and leaves what it had not finished to the other rail.
    fn take_down(&mut self, index: usize, report: &mut impl FnMut(Event<'_, T>)) {
        let Some(rail) = &mut self.rails[index] else { return };
        (rail.state, rail.load, rail.is_probed, rail.silence, rail.failure) =
            (State::Down, 0, false, (0, 0), None);
        let last_news = |event: Event<'_, Work<T>>| {
            pass_on(event, &mut self.numbering, &mut self.controls, report)
        };
        let left = rail.pair.take().map_or(Vec::new(), |pair| pair.close(last_news));
        for Unfinished { token, message } in left.into_iter().rev() {
            match (token, message) {
                (token, Some((body, note))) if is_numbered(note) => {
                    self.backlog.push_front((body, note, token))
                }
                (Some(Work::Read(copy)), _) => self.reads.push_front(copy),
                (Some(Work::Write(copy)), _) => self.writes.push_front(copy),
                _ => {}
            }
        }
        self.rails[index].take_if(|rail| rail.way.place.device.fault.get().is_some());
        self.primary = 1 - index;
    }

    fn obey(&mut self, control: Control, report: &mut impl FnMut(Event<'_, T>)) -> Result<()> {
        let Control { generation, queue_pair, first_packet, .. } = control;
        let index = control.rail as usize % 2;
        let Some(rail) = self.rails[index].as_ref().filter(|rail| generation >= rail.generation)
        else {
            return Ok(());
        };
        let theirs = rail.theirs.filter(|_| queue_pair != 0).map(|known| Endpoint {
            queue_pair,
            first_packet,
            ..known
        });
        let is_answer = self.leads && theirs.is_some();
        if is_answer && rail.state != State::Offered {
            return Ok(());
        } else if !is_answer {
            let has_other = self.rails[1 - index].as_ref().is_some_and(Rail::is_connected);
            ensure!(has_other, NodeLost, "both RDMA ports have failed");
            self.take_down(index, report);
        }
        let (Some(theirs), Some(rail)) = (theirs, &mut self.rails[index]) else { return Ok(()) };
        rail.generation = generation;
        let own = if is_answer { Ok(None) } else { rail.open(self.shape, self.label).map(Some) };
        match own.and_then(|own| rail.connect(theirs).map(|()| own)) {
            Ok(None) => {}
            Ok(own) => self.tell(index, own),
            Err(_) => {
                self.take_down(index, report);
                self.tell(index, None);
            }
        }
        Ok(())
    }

    /// Probes the rails, gives up a silent one, and offers one that is down. Returns whether that needs a turn.
    pub fn tend(&mut self, now: Instant) -> bool {
        if self.next_round.is_none_or(|due| now < due) {
            return false;
        }
        self.next_round = Some(now + self.patience / ROUNDS);
        for rail in self.rails.iter_mut().flatten() {
            let progress = rail.pair.as_ref().map_or(0, Connection::progress);
            rail.silence = (
                progress,
                if progress == rail.silence.0 { rail.silence.1.saturating_add(1) } else { 0 },
            );
            if rail.is_connected() {
                rail.probe();
            }
        }
        for index in 0..2 {
            let other = self.rails[1 - index].as_ref();
            let other_answers =
                other.is_some_and(|other| other.state == State::Up && other.silence.1 == 0);
            let is_due = |rail: &&mut Rail<T>| other_answers && rail.silence.1 >= SILENT_ROUNDS;
            let Some(rail) = self.rails[index].as_mut().filter(is_due) else { continue };
            if rail.state == State::Up {
                rail.failure =
                    Some(error!(NodeLost, "RDMA on {} gets no answer", rail.way.place.port));
            } else if rail.state == State::Down
                && self.leads
                && let Ok(own) = rail.open(self.shape, self.label)
            {
                (rail.state, rail.generation) = (State::Offered, rail.generation + 1);
                self.tell(index, Some(own));
            }
        }
        self.rails.iter_mut().for_each(|rail| {
            _ = rail.take_if(|rail| {
                rail.state == State::Down && rail.way.place.device.fault.get().is_some()
            })
        });
        true
    }

    /// Stops the devices, and returns the tokens that were never reported.
    pub fn close(self) -> Vec<T> {
        let mut all: Vec<_> = self.backlog.into_iter().filter_map(|(.., token)| token).collect();
        for pair in self.rails.into_iter().flatten().filter_map(|rail| rail.pair) {
            let left = pair.close(|event| {
                if let Event::Finished(work) = event {
                    all.push(work);
                }
            });
            all.extend(left.into_iter().filter_map(|work| work.token));
        }
        let waiting = self.reads.into_iter().chain(self.writes).map(|copy| copy.token);
        let refused = self.refused.into_iter().map(|(token, _)| token);
        all.into_iter().filter_map(Work::into_token).chain(waiting).chain(refused).collect()
    }
}

/// Turns a queue pair's event into the caller's, or into a control message.
fn pass_on<T>(
    event: Event<'_, Work<T>>,
    numbering: &mut Numbering,
    controls: &mut VecDeque<Control>,
    report: &mut impl FnMut(Event<'_, T>),
) {
    match event {
        Event::Finished(work) => {
            work.into_token().into_iter().for_each(|token| report(Event::Finished(token)))
        }
        Event::Message { body, note } => numbering.take(body, note, |label, body| match label {
            Label::Callers(byte) => report(Event::Message { body, note: byte.into() }),
            Label::Control => controls.extend(bytemuck::try_pod_read_unaligned::<Control>(body)),
        }),
    }
}
