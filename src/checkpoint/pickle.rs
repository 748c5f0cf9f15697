//! Python's pickle format (protocols 2 to 5), read as inert data.
//!
//! Nothing is imported or called: a call is recorded as an [`Object::Call`] for the reader to look at. Objects live in
//! one list and refer to each other by index, so shared and cyclic references cost nothing and no depth can overflow
//! the stack.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Take};

use anyhow::{Context, Result, bail, ensure};

/// The longest pickle. That of the largest released model, tensor data aside, takes under 200 kB.
const MAX_BYTES: u64 = 64 << 20;
/// The most instructions and copied entries, which bounds time and memory.
const MAX_WORK: usize = 2_000_000;

/// An object's place in its [`Pickle`].
pub type Id = usize;

/// A Python value, as far as finding tensors needs it.
#[derive(Debug)]
pub enum Object {
    None,
    Int(i64),
    Text(String),
    /// A class or function, as `module.name`.
    Global(String),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// A `dict` or an `OrderedDict`.
    Dict(Vec<(Id, Id)>),
    /// A callable and its tuple of arguments.
    Call(Id, Id),
    /// A reference to data outside the pickle.
    Persistent(Id),
    /// A float, a set, bytes, a huge integer.
    Other,
}

/// One parsed pickle.
pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

impl Pickle {
    /// Parses one pickle, and leaves `reader` just after it.
    pub fn read(reader: impl BufRead) -> Result<Self> {
        let mut machine = Machine {
            reader: reader.take(MAX_BYTES),
            pickle: Self { objects: Vec::new(), root: 0 },
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
            work: 0,
        };
        while machine.step()? {}
        machine.pickle.root = machine.pop()?;
        Ok(machine.pickle)
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = &self.objects[id] { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = &self.objects[id] { Some(text) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        if let Object::Global(name) = &self.objects[id] { Some(name) } else { None }
    }

    /// An integer that is not negative.
    pub fn count(&self, id: Id) -> Option<usize> {
        if let Object::Int(value) = self.objects[id] { value.try_into().ok() } else { None }
    }
}

struct Machine<R> {
    reader: Take<R>,
    pickle: Pickle,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    work: usize,
}

impl<R: BufRead> Machine<R> {
    /// Follows one instruction; false after the last. The comments give the names in Python's `pickletools`.
    fn step(&mut self) -> Result<bool> {
        self.spend(1)?;
        match self.unsigned(1)? as u8 {
            b'.' => return Ok(false),                                            // STOP
            0x80 => _ = self.unsigned(1)?,                                       // PROTO
            0x95 => _ = self.unsigned(8)?,                                       // FRAME
            b'(' => self.marks.push(self.stack.len()),                           // MARK
            b'0' | b'b' => _ = self.pop()?, // POP; BUILD, whose attributes hold no weights
            b'1' | 0x90 => _ = self.pop_marked()?, // POP_MARK, ADDITEMS
            b'q' => self.remember(1)?,      // BINPUT
            b'r' => self.remember(4)?,      // LONG_BINPUT
            0x94 => _ = self.memo.insert(self.memo.len() as u64, self.top()?), // MEMOIZE
            b'h' => self.recall(1)?,        // BINGET
            b'j' => self.recall(4)?,        // LONG_BINGET
            b'a' => self.pop_last(1).and_then(|items| self.append(items))?, // APPEND
            b'e' => self.pop_marked().and_then(|items| self.append(items))?, // APPENDS
            b's' => self.pop_last(2).and_then(|items| self.set_items(&items))?, // SETITEM
            b'u' => self.pop_marked().and_then(|items| self.set_items(&items))?, // SETITEMS
            code => {
                let object = self.object(code)?;
                self.stack.push(self.pickle.objects.len());
                self.pickle.objects.push(object);
            }
        }
        Ok(true)
    }

    /// Follows an instruction that makes an object.
    fn object(&mut self, code: u8) -> Result<Object> {
        Ok(match code {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Int((code == 0x88).into()), // NEWTRUE, NEWFALSE
            b'K' => Object::Int(self.unsigned(1)? as i64),     // BININT1
            b'M' => Object::Int(self.unsigned(2)? as i64),     // BININT2
            b'J' => Object::Int((self.unsigned(4)? as i32).into()), // BININT
            0x8a => long(&self.counted(1)?),                   // LONG1
            0x8c | b'U' => self.text(1)?,                      // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => self.text(4)?,                      // BINUNICODE, BINSTRING
            b'G' => self.unsigned(8).map(|_| Object::Other)?,  // BINFLOAT
            b'C' => self.counted(1).map(|_| Object::Other)?,   // SHORT_BINBYTES
            b'B' | 0x8b => self.counted(4).map(|_| Object::Other)?, // BINBYTES, LONG4
            0x8e | 0x96 => self.counted(8).map(|_| Object::Other)?, // BINBYTES8, BYTEARRAY8
            0x8f => Object::Other,                             // EMPTY_SET
            b')' | b']' => Object::Sequence(Vec::new()),       // EMPTY_TUPLE, EMPTY_LIST
            b't' | 0x91 => Object::Sequence(self.pop_marked()?), // TUPLE, FROZENSET
            0x85..=0x87 => Object::Sequence(self.pop_last(usize::from(code - 0x84))?), // TUPLE1 to TUPLE3
            b'}' => Object::Dict(Vec::new()),                  // EMPTY_DICT
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)), // GLOBAL
            0x93 => self.stack_global()?,                      // STACK_GLOBAL
            b'Q' => Object::Persistent(self.pop()?),           // BINPERSID
            b'R' | 0x81 => self.call()?,                       // REDUCE, NEWOBJ
            0x92 => self.pop().and_then(|_| self.call())?,     // NEWOBJ_EX
            _ => bail!("its index has the unknown pickle instruction {code:#04x}"),
        })
    }

    fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work;
        ensure!(self.work <= MAX_WORK, "its index takes more than {MAX_WORK} pickle instructions");
        Ok(())
    }

    /// A little-endian integer of `width` bytes.
    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.reader.read_exact(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count. Memory grows with what is really there, whatever the count claims.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let (count, mut bytes) = (self.unsigned(width)?, Vec::new());
        self.reader.by_ref().take(count).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == count, io::Error::from(io::ErrorKind::UnexpectedEof));
        Ok(bytes)
    }

    fn text(&mut self, width: usize) -> Result<Object> {
        Ok(String::from_utf8(self.counted(width)?).map_or(Object::Other, Object::Text))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.reader.read_line(&mut line)?;
        line.pop();
        Ok(line)
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context("its index is not a valid pickle")
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.pop_last(1)?[0])
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).context("its index is not a valid pickle")?;
        Ok(self.stack.split_off(start))
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.unwrap_or(usize::MAX))
    }

    fn remember(&mut self, width: usize) -> Result<()> {
        let key = self.unsigned(width)?;
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<()> {
        let key = self.unsigned(width)?;
        self.stack.push(*self.memo.get(&key).context("its index refers to an object that it never defines")?);
        Ok(())
    }

    fn append(&mut self, items: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        if let Object::Sequence(list) = &mut self.pickle.objects[top] {
            list.extend(items);
        }
        Ok(())
    }

    fn set_items(&mut self, items: &[Id]) -> Result<()> {
        let top = self.top()?;
        if let Object::Dict(entries) = &mut self.pickle.objects[top] {
            entries.extend(items.as_chunks().0.iter().map(|&[key, value]| (key, value)));
        }
        Ok(())
    }

    fn stack_global(&mut self) -> Result<Object> {
        let (name, module) = (self.pop()?, self.pop()?);
        let [module, name] = [module, name].map(|id| self.pickle.text(id).unwrap_or_default());
        let path = format!("{module}.{name}");
        self.spend(path.len())?;
        Ok(Object::Global(path))
    }

    fn call(&mut self) -> Result<Object> {
        let (arguments, callable) = (self.pop()?, self.pop()?);
        let pickle = &self.pickle;
        if pickle.global(callable) != Some("collections.OrderedDict") {
            return Ok(Object::Call(callable, arguments));
        }
        // Python 2 passes the entries as a list of pairs; Python 3 sets them afterwards.
        let pairs = pickle.sequence(arguments).and_then(|all| pickle.sequence(*all.first()?)).unwrap_or_default();
        let entry = |&pair: &Id| if let &[key, value] = pickle.sequence(pair)? { Some((key, value)) } else { None };
        let entries = pairs.iter().filter_map(entry).collect();
        self.spend(pairs.len())?;
        Ok(Object::Dict(entries))
    }
}

/// A little-endian two's complement integer.
fn long(bytes: &[u8]) -> Object {
    let mut wide = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 }; 8];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Object::Other };
    low.copy_from_slice(bytes);
    Object::Int(i64::from_le_bytes(wide))
}
