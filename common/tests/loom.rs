//! The board under every ordering that a weak memory model allows. loom calls a lost wake-up a deadlock.

use dpucoll_common::{Result, descriptor, ensure, limits, types};
use loom::sync::{Arc, Notify, atomic};

#[allow(dead_code)]
#[path = "../src/board.rs"]
mod board;

use atomic::{AtomicU64, Ordering::Relaxed};
use board::{Board, Geometry, Sleeper};
use descriptor::{Completion, Descriptor, Receipt, Verb};

struct Shared {
    board: Board<Vec<AtomicU64>>,
    /// Stands for a buffer.
    data: AtomicU64,
    bell: Notify,
}

/// Runs the two sides at once, on a ring of one entry.
fn model(host: fn(&Shared), agent: fn(&Shared)) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(3), 100_000);
    builder.check(move || {
        let geometry = Geometry { entries: 1, slots: 1 };
        let words = (0..geometry.bytes() / 8).map(|_| AtomicU64::new(0)).collect();
        let shared = Arc::new(Shared {
            board: Board::new(words, geometry).unwrap(),
            data: AtomicU64::new(0),
            bell: Notify::new(),
        });
        let theirs = shared.clone();
        let thread = loom::thread::spawn(move || agent(&theirs));
        host(&shared);
        thread.join().unwrap();
    });
}

impl Shared {
    fn sleep_until(&self, sleeper: Sleeper, has_work: impl Fn() -> bool) {
        while !has_work() {
            self.board.announce_sleep(sleeper);
            if !has_work() {
                self.bell.wait();
            }
            self.board.cancel_sleep(sleeper);
        }
    }

    fn wake(&self, sleeper: Sleeper) {
        if self.board.must_wake(sleeper) {
            self.bell.notify();
        }
    }
}

fn numbered(number: u64) -> Descriptor {
    Descriptor {
        count: number,
        inline: [number as u8; 64],
        ..Descriptor::new(Verb::Operate, number as u32)
    }
}

#[test]
fn a_sleeping_agent_wakes_and_sees_the_descriptor_and_the_input() {
    model(
        |shared| {
            shared.data.store(7, Relaxed);
            assert!(shared.board.push(&mut 0, &numbered(1)));
            shared.wake(Sleeper::Agent);
        },
        |shared| {
            shared.sleep_until(Sleeper::Agent, || shared.board.has_requests(0));
            let descriptor = shared.board.pop(&mut 0).unwrap().unwrap();
            assert_eq!(
                (bytemuck::bytes_of(&descriptor), shared.data.load(Relaxed)),
                (bytemuck::bytes_of(&numbered(1)), 7)
            );
        },
    );
}

#[test]
fn an_entry_is_not_reused_until_it_has_been_copied() {
    model(
        |shared| {
            let mut position = 0;
            (1..=2).for_each(|number| _ = shared.board.push(&mut position, &numbered(number)));
        },
        |shared| {
            let mut position = 0;
            while let Some(descriptor) = shared.board.pop(&mut position).unwrap() {
                assert_eq!(
                    bytemuck::bytes_of(&descriptor),
                    bytemuck::bytes_of(&numbered(position))
                );
            }
        },
    );
}

#[test]
fn a_sleeping_host_wakes_and_sees_the_completion_and_the_output() {
    const RECEIPT: Receipt = Receipt { slot: 0, serial: 1 };
    model(
        |shared| {
            shared.sleep_until(Sleeper::Host, || shared.board.is_complete(RECEIPT));
            assert_eq!(shared.data.load(Relaxed), 7);
            assert_eq!(shared.board.completion(RECEIPT).unwrap().outcome().unwrap(), b"result");
        },
        |shared| {
            shared.data.store(7, Relaxed);
            shared.board.complete(0, &Completion::new(1, Ok(b"result")));
            shared.wake(Sleeper::Host);
        },
    );
}
