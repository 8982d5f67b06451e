//! A cache that drops its least recently used entries.

use std::hash::Hash;

use lru::LruCache;

/// Holds entries up to a total weight of about `MAX`. An entry weighs 1 unless it is given a weight.
pub struct Cache<K, V, const MAX: usize> {
    entries: LruCache<K, (V, usize)>,
    weight: usize,
}

impl<K: Hash + Eq, V, const MAX: usize> Default for Cache<K, V, MAX> {
    fn default() -> Self {
        Self { entries: LruCache::unbounded(), weight: 0 }
    }
}

impl<K: Hash + Eq, V, const MAX: usize> Cache<K, V, MAX> {
    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        Some(&mut self.entries.get_mut(key)?.0)
    }

    pub fn get_or_insert(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        self.get_or_weigh(key, || (make(), 1))
    }

    pub fn insert(&mut self, key: K, value: V, weight: usize) -> &mut V {
        self.remove(&key);
        self.get_or_weigh(key, || (value, weight))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.entries.pop(key).inspect(|(_, weight)| self.weight -= weight).map(|(value, _)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.iter_mut().map(|(_, (value, _))| value)
    }

    fn get_or_weigh(&mut self, key: K, make: impl FnOnce() -> (V, usize)) -> &mut V {
        while self.weight > MAX {
            self.weight -= self.entries.pop_lru().map_or(self.weight, |(_, (_, weight))| weight);
        }
        let make = || {
            let (value, weight) = make();
            self.weight += weight;
            (value, weight)
        };
        &mut self.entries.get_or_insert_mut(key, make).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_drops_only_what_was_used_longest_ago() {
        let mut cache = Cache::<char, u32, 10>::default();
        cache.insert('a', 1, 4);
        cache.insert('b', 2, 4);
        cache.insert('c', 3, 4);
        cache.get(&'a');
        cache.get_or_insert('d', || 4);
        let kept = ['a', 'b', 'c', 'd'].map(|key| cache.get(&key).copied());
        assert_eq!((kept, cache.weight), ([Some(1), None, Some(3), Some(4)], 9));
    }
}
