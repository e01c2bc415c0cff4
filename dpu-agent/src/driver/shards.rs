//! The threads that turn the data path's shards.

use super::commands::Surroundings;
use super::poller::{Alarm, Poller, Source, TICK};
use super::relay::{Errand, Relay, Station};
use crate::datapath::{Mailbox, SCRATCH_BYTES, Shard};
use crate::fabric::{Dial, Link, Linked};
use crate::transfer::{Finished, Readiness, Staging};
use crate::wire::{ShardId, TeamKey};
use dpucoll_common::{Error, Result};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// A shard that has missed so many has stopped.
const STUCK_TICKS: u64 = 50;

/// What other threads have for a shard.
pub enum Mail {
    Finished(Finished),
    Linked(Box<dyn Link + Send>, Linked),
    Unreachable(Dial, Vec<TeamKey>, Error),
    HangUp,
}

/// What a shard shows of itself.
#[derive(Default)]
struct Gauges {
    staging_bytes: AtomicUsize,
    is_connected: AtomicBool,
    /// The main thread's ticks since its own last one.
    missed_ticks: AtomicU64,
}

struct Handle {
    mail: mpsc::Sender<Mail>,
    alarm: Arc<Alarm>,
    gauges: Arc<Gauges>,
}

pub struct Shards {
    all: Vec<Handle>,
    surroundings: Arc<Surroundings>,
    /// The main thread's.
    alarm: Arc<Alarm>,
    relay: Arc<Relay>,
}

impl Shards {
    pub fn new(surroundings: Arc<Surroundings>, alarm: Arc<Alarm>, relay: Arc<Relay>) -> Self {
        Self { all: Vec::new(), surroundings, alarm, relay }
    }

    pub fn start(&mut self, mailbox: Mailbox) -> Result<()> {
        let (settings, name) = (&self.surroundings.settings, format!("shard-{}", mailbox.id.0));
        let pool_bytes = settings.engine.pool_size / 2;
        let (staging, scratch) = (Staging::new(pool_bytes)?, Staging::memory(SCRATCH_BYTES)?);
        let (poller, (sender, mail), gauges) =
            (Poller::new()?, mpsc::channel(), Arc::<Gauges>::default());
        let alarm = poller.alarm.clone();
        self.all.push(Handle {
            mail: sender.clone(),
            alarm: alarm.clone(),
            gauges: gauges.clone(),
        });
        let late = move |finished| {
            let _ = sender.send(Mail::Finished(finished));
            alarm.ring();
        };
        let (surroundings, main, now) =
            (self.surroundings.clone(), self.alarm.clone(), Instant::now());
        let shard = Shard::new(mailbox, settings.fabric.timeout, staging, scratch);
        let thread = Thread {
            shard,
            poller,
            mail,
            gauges,
            surroundings,
            main,
            is_hanging_up: false,
            last_work: now,
            next_tick: now,
        };
        self.relay.add(name, thread, Arc::new(late))
    }

    /// `to_wake` has a bit for each.
    pub fn wake(&self, to_wake: u64) {
        let is_wanted = |(index, _): &(usize, _)| to_wake >> index & 1 == 1;
        self.all.iter().enumerate().filter(is_wanted).for_each(|(_, shard)| shard.alarm.ring());
    }

    pub fn call(&self, shard: ShardId, call: Mail) {
        if let Some(Handle { mail, alarm, .. }) = self.all.get(shard.index()) {
            let _ = mail.send(call);
            alarm.ring();
        }
    }

    pub fn hang_up(&self) {
        (1..=self.all.len()).for_each(|shard| self.call(ShardId(shard as u8), Mail::HangUp));
    }

    pub fn are_connected(&self) -> bool {
        self.all.iter().any(|shard| shard.gauges.is_connected.load(Relaxed))
    }

    pub fn tick(&self) {
        self.all.iter().for_each(|shard| _ = shard.gauges.missed_ticks.fetch_add(1, Relaxed));
    }

    pub fn is_stuck(&self) -> bool {
        self.all.iter().any(|shard| shard.gauges.missed_ticks.load(Relaxed) > STUCK_TICKS)
    }

    pub fn staging_bytes(&self) -> usize {
        self.all.iter().map(|shard| shard.gauges.staging_bytes.load(Relaxed)).sum()
    }
}

struct Thread {
    shard: Shard,
    poller: Poller,
    mail: mpsc::Receiver<Mail>,
    gauges: Arc<Gauges>,
    surroundings: Arc<Surroundings>,
    main: Arc<Alarm>,
    is_hanging_up: bool,
    last_work: Instant,
    next_tick: Instant,
}

impl Station for Thread {
    fn next(&mut self) -> Option<Errand> {
        loop {
            let now = Instant::now();
            let worked = self.take_mail(now) | self.turn(now);
            self.pause(worked, now);
            if let Some(job) = self.shard.jobs.pop_front() {
                return Some(Errand::Job(job));
            }
        }
    }

    fn report(&mut self, finished: Finished) {
        self.shard.finished.push(finished);
    }
}

impl Thread {
    /// Between turns: looks at its connections, for the longer the less it has to do.
    fn pause(&mut self, worked: bool, now: Instant) {
        self.last_work = if worked { now } else { self.last_work };
        let idle = now - self.last_work;
        if now >= self.next_tick {
            self.shard.tick(now);
            self.gauges.missed_ticks.store(0, Relaxed);
            self.next_tick = now + TICK;
        } else if worked {
            self.listen(Duration::ZERO);
        } else if idle < self.surroundings.settings.engine.spin && !self.shard.fabric.is_streaming()
        {
            std::thread::yield_now();
            self.listen(Duration::ZERO);
        } else {
            self.poller.alarm.set();
            let is_busy =
                self.take_mail(now) || self.turn(now) || self.shard.fabric.arm() == Readiness::Busy;
            let longest =
                if self.shard.must_poll { idle / 8 + Duration::from_micros(20) } else { TICK };
            let due = self.shard.datapath.resumes_at.unwrap_or(self.next_tick).min(self.next_tick);
            self.listen(if is_busy { Duration::ZERO } else { longest.min(due - now) });
            self.poller.alarm.clear();
        }
    }

    fn turn(&mut self, now: Instant) -> bool {
        let Self { shard, gauges, surroundings, .. } = self;
        let worked = shard.turn(now);
        surroundings.metrics.count_traffic(&mut shard.fabric.new, &mut shard.datapath.memory_bytes);
        gauges.staging_bytes.store(shard.staging.bytes_in_use(), Relaxed);
        gauges.is_connected.store(shard.fabric.connection_count() > 0, Relaxed);
        shard.fabric.new.dials.drain(..).for_each(|dial| _ = surroundings.dials.send(dial));
        if std::mem::take(&mut shard.has_reported) {
            self.main.ring();
        }
        worked || !shard.jobs.is_empty()
    }

    fn listen(&mut self, timeout: Duration) {
        for (source, _) in self.poller.wait(timeout) {
            match source {
                Source::Peer(index) => self.shard.fabric.note_wakeup(index),
                _ => self.shard.fabric.note_queues_wakeup(),
            }
        }
    }

    fn take_mail(&mut self, now: Instant) -> bool {
        let mut worked = false;
        while let Ok(call) = self.mail.try_recv() {
            self.shard.hear_losses(now);
            let fabric = &mut self.shard.fabric;
            match call {
                Mail::Linked(link, terms) => {
                    match self.poller.watch_link(&*link, fabric.next_index()) {
                        Ok(()) => fabric.adopt(link, terms, now),
                        Err(cause) => fabric.lose(&terms.peer, cause),
                    }
                }
                Mail::Unreachable(dial, denied, cause) => fabric.end_dial(dial, denied, cause),
                Mail::Finished(finished) => self.shard.finished.push(finished),
                Mail::HangUp => self.is_hanging_up = true,
            }
            if self.is_hanging_up {
                self.shard.fabric.hang_up();
            }
            worked = true;
        }
        worked
    }
}
