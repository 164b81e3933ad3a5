from warmroute.gateway.http.allowance import Allowance


def test_one_tenant_may_use_all_and_a_small_one_still_gets_in():
    allowance = Allowance()
    allowance.add("big", 3200)
    assert not allowance.is_exceeded("big", 3200)
    allowance.add("small", 100)
    assert (allowance.is_exceeded("big", 3200), allowance.is_exceeded("small", 3200)) == (True, False)
    allowance.add("small", 1)
    assert allowance.is_exceeded("small", 3200)


def test_the_reserve_has_an_end():
    allowance = Allowance()
    allowance.add("big", 3200)
    for number in range(5):
        allowance.add(f"small-{number}", 100)
        assert allowance.is_exceeded(f"small-{number}", 3200) == (number == 4)
