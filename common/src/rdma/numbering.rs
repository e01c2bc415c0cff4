//! Numbers messages, so that each is taken once and in order even if a port fails and the other carries it again.
//!
//! A message's note has its number, whether it is for the bond itself, and a byte of the caller's.

use std::collections::BTreeMap;

const IS_NUMBERED: u32 = 1 << 21;
const IS_CONTROL: u32 = 1 << 20;
/// Far more than can be between the two ends at once.
const NUMBERS: u32 = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Label {
    Callers(u8),
    Control,
}

#[derive(Default)]
pub struct Numbering {
    sent: u32,
    taken: u32,
    /// Those that have overtaken an earlier one, by number.
    early: BTreeMap<u32, (Label, Vec<u8>)>,
}

/// A message that only returns credit is not.
pub fn is_numbered(note: u32) -> bool {
    note & IS_NUMBERED != 0
}

impl Numbering {
    /// The next message's note.
    pub fn next(&mut self, label: Label) -> u32 {
        let number = self.sent;
        self.sent = (number + 1) % NUMBERS;
        IS_NUMBERED
            | number << 8
            | if let Label::Callers(byte) = label { byte.into() } else { IS_CONTROL }
    }

    /// Delivers whatever this message makes due.
    pub fn take(&mut self, body: &[u8], note: u32, mut deliver: impl FnMut(Label, &[u8])) {
        let label =
            if note & IS_CONTROL == 0 { Label::Callers(note as u8) } else { Label::Control };
        let number = (note >> 8) % NUMBERS;
        let lead = number.wrapping_sub(self.taken) % NUMBERS;
        if !is_numbered(note) || lead >= NUMBERS / 2 {
            return;
        } else if lead > 0 {
            self.early.insert(number, (label, body.into()));
            return;
        }
        deliver(label, body);
        self.taken = (number + 1) % NUMBERS;
        while let Some((label, body)) = self.early.remove(&self.taken) {
            deliver(label, &body);
            self.taken = (self.taken + 1) % NUMBERS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_that_come_twice_or_out_of_order_are_taken_once_and_in_order() {
        let (mut sender, mut receiver, mut taken) =
            (Numbering::default(), Numbering::default(), Vec::new());
        let message = |index: u32| {
            (
                if index.is_multiple_of(5) { Label::Control } else { Label::Callers(index as u8) },
                index.to_le_bytes().to_vec(),
            )
        };
        let all: Vec<_> = (0..3 * NUMBERS).map(message).collect();
        for batch in all.chunks(4) {
            let notes: Vec<_> = batch.iter().map(|(label, _)| sender.next(*label)).collect();
            for index in [2, 0, 3, 2, 0, 1, 3] {
                receiver.take(&[], 0, |_, _| unreachable!());
                receiver.take(&batch[index].1, notes[index], |label, body| {
                    taken.push((label, body.to_vec()))
                });
            }
        }
        assert_eq!(taken, all);
    }
}
