import unittest

from leap import is_leap


class Leap(unittest.TestCase):
    def test_centuries(self):
        self.assertEqual([is_leap(year) for year in (1900, 2000, 2024)], [False, True, True])
