//! Walks a program's chunks in the order in which every node starts them.

use crate::schedule::Program;
use crate::wire::Position;
use smallvec::SmallVec;

pub struct Cursor {
    chunk: u64,
    /// The routines that have this chunk.
    routines: SmallVec<[u32; 8]>,
    next: usize,
}

impl Cursor {
    pub fn new(program: &Program) -> Self {
        Self { chunk: 0, routines: (0..program.routines.len() as u32).collect(), next: 0 }
    }

    /// The next routine, and its chunk.
    pub fn peek(&self) -> Option<(usize, u64)> {
        self.routines.get(self.next).map(|routine| (*routine as usize, self.chunk))
    }

    pub fn has_passed(&self, program: &Program, position: Position) -> bool {
        self.peek().is_none_or(|(routine, chunk)| {
            position < Position { chunk, flow: program.routines[routine].id }
        })
    }

    pub fn step(&mut self, program: &Program) {
        self.next += 1;
        if self.next == self.routines.len() {
            (self.chunk, self.next) = (self.chunk + 1, 0);
            self.routines.retain(|routine| {
                program.routines[*routine as usize].count > self.chunk * program.choice.chunk
            });
        }
    }
}
