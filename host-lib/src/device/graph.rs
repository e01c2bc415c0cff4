//! The collectives that one stream has had captured into one graph.
//!
//! A replay repeats the graph's commands with the same values, so it cannot wait for a count that grows. Each piece is
//! therefore a persistent operation. The graph has a thread start it, waits for a word that the thread sets, and
//! resets that word.

use super::backend::Replay;
use crate::link::Guard;
use crate::memory::allocator::Allocation;
use crate::raw::Persistent;
use crate::{ErrorKind, Result};
use dpucoll_common::error::Context;
use dpucoll_common::lock;
use dpucoll_common::memory::Window;
use dpucoll_common::variables::complain;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, mpsc};

type Piece = Arc<Mutex<Persistent>>;

enum Command {
    /// The driver ends a graph in a callback that may not call the driver, so the thread drops what would.
    Keep(Guard),
    Run(Piece, Window),
}

/// It lives as long as the driver's graph and those that were instantiated from it.
pub struct Graph {
    pub id: u64,
    commands: mpsc::Sender<Command>,
    /// The latest. The graph's collectives run one after another, so they share it.
    pub staging: Mutex<Option<Arc<Allocation>>>,
}

impl Graph {
    pub fn new(id: u64) -> Result<Arc<Self>> {
        let (commands, all) = mpsc::channel();
        let serve = move || {
            let mut kept = Vec::new();
            for command in all {
                match command {
                    Command::Keep(guard) => kept.push(guard),
                    Command::Run(piece, done) => run(&piece, &done),
                }
            }
        };
        let thread = std::thread::Builder::new().name("dpucoll-graph".into()).spawn(serve);
        thread.or_fail(ErrorKind::System, "cannot start a graph's thread")?;
        Ok(Arc::new(Self { id, commands, staging: Mutex::default() }))
    }

    pub fn keep(&self, guard: Guard) {
        let _ = self.commands.send(Command::Keep(guard));
    }

    pub fn add(self: &Arc<Self>, piece: Persistent, done: Window) -> Replay {
        let (graph, piece, word) = (self.clone(), Arc::new(Mutex::new(piece)), done.clone());
        self.keep(Box::new(piece.clone()));
        let start = move || _ = graph.commands.send(Command::Run(piece.clone(), word.clone()));
        Replay { start: Box::new(start), done }
    }
}

fn run(piece: &Piece, done: &Window) {
    if let Err(error) = lock(piece).submit().and_then(|request| Ok(request.wait()?)) {
        // A replay has no request to report this, and the graph's later kernels would take the output for a result.
        complain(format_args!(
            "dpucoll: ending the process, since a collective in a CUDA graph failed: {error}"
        ));
        std::process::abort();
    }
    done.word().inspect(|word| word.store(1, Release));
}
