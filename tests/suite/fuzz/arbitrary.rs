//! Makes any type that `serde` can read, so that a new kind of event is fuzzed without a word here.
//!
//! Most numbers are small, so that ids meet, and most times are near each other. The rest are extremes.

use fastrand::Rng;
use serde::de::value::{Error, U32Deserializer};
use serde::de::{DeserializeSeed, Deserializer, EnumAccess, SeqAccess, VariantAccess, Visitor};

const TEXTS: [&str; 7] =
    ["", "add", "_Z3addIfLi2EEvPT_", "_ZN1aIS_IS0_EE", "f<<(é>", "\x1b[2J\u{202e}", "</script>\"\0"];

pub struct Arbitrary<'a> {
    pub rng: &'a mut Rng,
    /// Unix nanoseconds. It moves on as times are made.
    pub now: i64,
    /// One value in this many is an extreme.
    pub rarity: u32,
}

impl Arbitrary<'_> {
    fn pick<T: Copy>(&mut self, usual: T, extremes: &[T]) -> T {
        if self.rng.u32(..self.rarity) == 0 { *self.rng.choice(extremes).unwrap() } else { usual }
    }
}

macro_rules! numbers {
    ($($method:ident $visit:ident $type:ident below $bound:literal,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let (usual, any) = (self.rng.u8(..$bound) as $type, self.rng.u64(..) as $type);
            visitor.$visit(self.pick(usual, &[$type::MIN, $type::MAX, $type::MAX / 2 as $type, any]))
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Arbitrary<'_> {
    type Error = Error;

    numbers! {
        deserialize_u16 visit_u16 u16 below 4,
        deserialize_u32 visit_u32 u32 below 4,
        deserialize_u64 visit_u64 u64 below 4,
    }

    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let usual = u8::from(self.rng.u8(..32) > 0);
        visitor.visit_u8(self.pick(usual, &[0, 2, 255]))
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let scale = self.rng.u32(..10);
        self.now += self.rng.i64(0..10_i64.pow(scale));
        visitor.visit_i64(self.pick(self.now, &[0, -1, 1, i64::MIN, i64::MAX, i64::MAX - 1, self.now - (1 << 42)]))
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_f64(self.pick(1.0, &[0.0, -1.0, 1e30, f64::MAX, f64::MIN_POSITIVE, f64::INFINITY, f64::NAN]))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.rng.u8(..4) == 0)
    }

    /// All that is left is text.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let times = self.pick(1, &[50]);
        visitor.visit_string(self.rng.choice(TEXTS).unwrap().repeat(times))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.rng.u8(..3) == 0 { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.rng.usize(..5);
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Items(self, length))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, variants: &[&str], visitor: V) -> Result<V::Value, Error> {
        let index = self.rng.u32(..variants.len() as u32);
        visitor.visit_enum(Variant(self, index))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 char str string bytes byte_buf unit unit_struct tuple_struct map identifier ignored_any
    }
}

struct Items<'a, 'b>(&'a mut Arbitrary<'b>, usize);

impl<'de> SeqAccess<'de> for Items<'_, '_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }
}

struct Variant<'a, 'b>(&'a mut Arbitrary<'b>, u32);

impl<'de> EnumAccess<'de> for Variant<'_, '_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<(T::Value, Self), Error> {
        Ok((seed.deserialize(U32Deserializer::<Error>::new(self.1))?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, '_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_tuple(fields.len(), visitor)
    }
}
