//! Events refer to names, GPUs and threads by small ids. The directory knows what each id stands for. Every look-up can
//! fail, since a damaged recording may use an id that it never defined.

use std::rc::Rc;

use foldhash::HashMap;

use super::otlp::Attributes;
use crate::model::event::{Device, DeviceId, NameId, ThreadId};
use crate::model::kernel_name::KernelName;
use crate::model::kernel_name::class::{Rule, class_of};
use crate::semconv::{self, UNKNOWN_NAME};

/// Past this many threads, names are forgotten. That costs only an attribute, so the autograd threads' alone are kept.
const MAX_THREADS: usize = 16_384;

/// The id of a short kernel name. Instances of one template share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShortId(u32);

/// The id of a class of kernels. The ids count up from zero, so they can index a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassId(pub usize);

#[derive(Default)]
struct Name {
    /// A kernel's symbol is replaced by its demangled name when it is first used.
    text: Option<Box<str>>,
    short: Option<ShortId>,
}

#[derive(Clone, Copy, Default)]
struct ThreadNames {
    /// PyTorch's autograd threads are known by this name, so it is kept even when the program gives another.
    system: Option<NameId>,
    given: Option<NameId>,
}

#[derive(Default)]
pub struct Directory {
    names: Vec<Name>,
    shorts: Vec<(Rc<str>, ClassId)>,
    classes: Vec<Box<str>>,
    class_rules: Vec<Rule>,
    short_ids: HashMap<Rc<str>, ShortId>,
    devices: HashMap<DeviceId, Device>,
    threads: HashMap<ThreadId, ThreadNames>,
}

impl Directory {
    pub fn new(class_rules: Vec<Rule>) -> Self {
        Self { class_rules, ..Self::default() }
    }

    pub fn define_name(&mut self, id: NameId, text: Box<str>) {
        self.name_mut(id).text.get_or_insert(text);
    }

    pub fn define_device(&mut self, device: Device) {
        self.devices.insert(device.id, device);
    }

    pub fn define_thread(&mut self, id: ThreadId, name: NameId) {
        self.thread_mut(id).system = Some(name);
    }

    /// Takes the name that the program gave the thread, which is shown in place of the system's.
    pub fn name_thread(&mut self, id: ThreadId, name: NameId) {
        self.thread_mut(id).given = Some(name);
    }

    fn thread_mut(&mut self, id: ThreadId) -> &mut ThreadNames {
        if self.threads.len() >= MAX_THREADS {
            let autograd = self.threads.iter().filter(|(thread, _)| self.is_autograd(**thread)).take(MAX_THREADS / 2);
            self.threads = autograd.map(|(thread, name)| (*thread, *name)).collect();
        }
        self.threads.entry(id).or_default()
    }

    pub fn text(&self, id: NameId) -> &str {
        self.known_text(id).unwrap_or(UNKNOWN_NAME)
    }

    pub fn known_text(&self, id: NameId) -> Option<&str> {
        self.names.get(id.0 as usize)?.text.as_deref()
    }

    pub fn device(&self, id: DeviceId) -> Option<&Device> {
        self.devices.get(&id)
    }

    pub fn uuid(&self, id: DeviceId) -> Option<&str> {
        Some(&self.device(id)?.uuid)
    }

    /// Adds the attributes that identify a device. MIG slices of one GPU share its `hw.id`, so they need a second.
    pub fn identify(&self, id: DeviceId, attributes: Attributes) -> Attributes {
        let Some(device) = self.device(id) else { return attributes };
        attributes.text(semconv::HW_ID, &device.uuid).known(semconv::MIG_ID, device.mig_uuid.as_deref())
    }

    pub fn thread_name(&self, id: ThreadId) -> Option<&str> {
        let names = self.threads.get(&id)?;
        [names.given, names.system].into_iter().find_map(|name| self.known_text(name?))
    }

    pub fn is_autograd(&self, id: ThreadId) -> bool {
        let name = self.threads.get(&id).and_then(|names| self.known_text(names.system?));
        name.is_some_and(|name| name.starts_with(ThreadId::AUTOGRAD_NAME))
    }

    #[inline]
    pub fn kernel(&mut self, id: NameId) -> ShortId {
        self.names.get(id.0 as usize).and_then(|name| name.short).unwrap_or_else(|| self.demangle(id))
    }

    pub fn short(&self, id: ShortId) -> &str {
        &self.shorts[id.0 as usize].0
    }

    /// Gives a kernel's short name, which is the one that its span has.
    #[inline]
    pub fn kernel_name(&mut self, id: NameId) -> &str {
        let short = self.kernel(id);
        self.short(short)
    }

    #[inline]
    pub fn class(&self, kernel: ShortId) -> ClassId {
        self.shorts[kernel.0 as usize].1
    }

    pub fn class_name(&self, id: ClassId) -> &str {
        &self.classes[id.0]
    }

    pub fn short_id(&mut self, short: &str) -> ShortId {
        self.classified(short, short)
    }

    fn classified(&mut self, short: &str, qualified: &str) -> ShortId {
        *self.short_ids.entry(short.into()).or_insert_with_key(|short| {
            let class = class_of(qualified, &self.class_rules);
            let index = self.classes.iter().position(|known| **known == *class).unwrap_or_else(|| {
                self.classes.push(class.into());
                self.classes.len() - 1
            });
            self.shorts.push((Rc::clone(short), ClassId(index)));
            ShortId(self.shorts.len() as u32 - 1)
        })
    }

    #[cold]
    fn demangle(&mut self, id: NameId) -> ShortId {
        let kernel = KernelName::new(self.text(id));
        let short = self.classified(&kernel.short, &kernel.qualified());
        let name = self.name_mut(id);
        name.short = Some(short);
        if let Some(text) = &mut name.text {
            *text = kernel.full.into();
        }
        short
    }

    fn name_mut(&mut self, id: NameId) -> &mut Name {
        let index = id.0.min(NameId::LIMIT) as usize;
        if self.names.len() <= index {
            self.names.resize_with(index + 1, Name::default);
        }
        &mut self.names[index]
    }
}
